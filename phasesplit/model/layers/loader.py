"""Loads one rank's shard of the tensors into a back end's format, for the blocks of a layer."""

from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple

import torch

from phasesplit.core.sharding import Shard, as_slice
from phasesplit.kernels.interface import Array, Cache, Collectives, Kernels, Matrix
from phasesplit.kernels.quantized_weight import Weight, concat_rows, select_rows
from phasesplit.model.config import ModelConfig
from phasesplit.model.weights import Weights


class Projection(NamedTuple):
    """A linear layer of the checkpoint."""

    name: str
    outputs: int
    own_rows: range | torch.Tensor | None = None
    """The outputs that this rank computes, in order. None is all of them."""


class Loader(Generic[Array, Matrix, Cache]):
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels[Array, Matrix, Cache],
        max_positions: int,
        collectives: Collectives[Array] | None = None,
        on_matrix: Callable[[Weight], None] = lambda weight: None,
    ) -> None:
        self._on_matrix = on_matrix
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self.max_positions = max_positions
        self.collectives = collectives
        self.shard = collectives.shard if collectives else Shard()
        self._tables: dict[Hashable, Array] = {}

    def matrix(self, *projections: Projection, inputs: int, has_bias: bool = False) -> Matrix:
        """Load projections that share an input, such as Q, K and V, as one merged matrix."""
        weights: list[Weight] = []
        biases: list[torch.Tensor] = []
        for name, outputs, own_rows in projections:
            own = range(outputs) if own_rows is None else own_rows
            rows = as_slice(own) if isinstance(own, range) else own
            weight = self.weights.read_matrix(f"{name}.weight", outputs, inputs)
            weights.append(select_rows(weight, rows))
            if has_bias:
                biases.append(self.weights.read(f"{name}.bias", outputs)[rows])
        return self.pack(concat_rows(weights), torch.cat(biases) if has_bias else None)

    def pack(self, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """Put one matrix, or that of every expert, into the back end's format."""
        self._on_matrix(weight)
        is_experts = len(weight.shape) == 3
        return (self.kernels.pack_experts if is_experts else self.kernels.pack)(weight, bias)

    def norm_weight(self, name: str, size: int) -> torch.Tensor:
        return self.weights.read(f"{name}.weight", size).float() + self.config.norm_offset

    def position_table(self, make: Callable[..., torch.Tensor], *arguments: Hashable) -> Array:
        """Return `make(*arguments, max_positions)`. Layers with equal arguments share one copy."""
        if (key := (make, arguments)) not in self._tables:
            self._tables[key] = self.kernels.from_torch(make(*arguments, self.max_positions))
        return self._tables[key]
