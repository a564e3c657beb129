"""A block's last product, which joins the ranks' parts into the whole hidden state on each rank."""

from collections.abc import Sequence
from typing import Generic

import torch

from phasesplit.core.sharding import as_slice, split_columns
from phasesplit.kernels.interface import Array, Cache, Collectives, Matrix
from phasesplit.kernels.quantized_weight import Weight, select_columns, select_rows
from phasesplit.model.layers.loader import Loader


class OutputSharding(Generic[Array]):
    """How ranks share a product when each has computed some columns of its input.

    Row-parallel is Megatron's way: a rank multiplies its own inputs, and an all-reduce adds the
    partial sums. Their rounding depends on the degree. So where results must be exact the product
    is column-parallel: ranks all-gather the inputs, each computes some outputs whole, and they
    all-gather those.
    """

    def __init__(
        self,
        collectives: Collectives[Array] | None,
        input_parts: Sequence[range],
        outputs: int,
        needs_all_inputs: bool = False,
    ) -> None:
        self._collectives, self._input_parts = collectives, input_parts
        self._output_parts = split_columns(outputs, len(input_parts))
        self._is_row_parallel = bool(collectives and not (collectives.is_exact or needs_all_inputs))
        self._rank = collectives.shard.rank if collectives else 0

    def own_weight(self, weight: Weight) -> Weight:
        if self._is_row_parallel:
            return select_columns(weight, self._input_parts[self._rank])
        return select_rows(weight, as_slice(self._output_parts[self._rank]))

    def own_bias(self, bias: torch.Tensor | None) -> torch.Tensor | None:
        if bias is None or self._is_row_parallel:
            return bias if self._rank == 0 else None
        return bias[..., as_slice(self._output_parts[self._rank])]

    def before(self, x: Array) -> Array:
        """Turn this rank's columns into the inputs that its part of the weight needs."""
        if not self._collectives or self._is_row_parallel:
            return x
        return self._collectives.all_gather(x, self._input_parts, in_place=True)

    def after(self, x: Array) -> Array:
        """Turn this rank's part of the product into the whole."""
        if not self._collectives:
            return x
        if self._is_row_parallel:
            return self._collectives.all_reduce(x)
        return self._collectives.all_gather(x, self._output_parts)


class OutputProjection(Generic[Array, Matrix, Cache]):
    def __init__(
        self,
        loader: Loader[Array, Matrix, Cache],
        name: str,
        input_parts: Sequence[range],
        has_bias: bool = False,
    ) -> None:
        """`input_parts` has each rank's columns of the input."""
        self._kernels, hidden = loader.kernels, loader.config.hidden_size
        weight = loader.weights.read_matrix(f"{name}.weight", hidden, input_parts[-1].stop)
        bias = loader.weights.read(f"{name}.bias", hidden) if has_bias else None
        # In GPTQ's activation order, a quantization group has inputs from every rank.
        is_reordered = not isinstance(weight, torch.Tensor) and weight.input_order is not None
        sharding = OutputSharding(loader.collectives, input_parts, hidden, is_reordered)
        self._matrix = loader.pack(sharding.own_weight(weight), sharding.own_bias(bias))
        self._sharding = sharding

    def __call__(self, x: Array) -> Array:
        return self._sharding.after(self._kernels.linear(self._sharding.before(x), self._matrix))
