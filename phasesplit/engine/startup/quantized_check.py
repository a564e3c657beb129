"""Compares a back end's quantized products with the reference, on rows of the model's own weights.

A model may mix formats, and merging matrices can make new ones. So the formats are known only once
the matrices are packed.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from phasesplit.core.activations import Activation
from phasesplit.engine.startup.kernel_check import Results, compare_with_reference
from phasesplit.kernels.interface import Experts, Kernels
from phasesplit.kernels.quantized_weight import QuantizedWeight, Weight

_SAMPLE_OUTPUTS, _SAMPLE_EXPERTS = 80, 2
_TOKENS = (1, 7, 131, 513)
"""Decode and prefill may use different kernels."""


class QuantizedSamples:
    """A few rows of each kind of quantized matrix in a model."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, QuantizedWeight] = {}

    def add(self, weight: Weight) -> None:
        if isinstance(weight, QuantizedWeight):
            experts = (slice(_SAMPLE_EXPERTS),) * (len(weight.shape) - 2)
            sample = weight.map(lambda each: each[*experts, :_SAMPLE_OUTPUTS].clone())
            self._by_kind.setdefault(_kind(sample), sample)

    def __iter__(self) -> Iterator[QuantizedWeight]:
        return iter(self._by_kind.values())


def _kind(weight: QuantizedWeight) -> Hashable:
    """What a back end may choose a kernel by."""
    numbers = [each for each in (weight.scales, weight.offsets) if each is not None]
    dtypes = (torch.bfloat16, torch.float16)
    fit = tuple(each.to(dtype).float().equal(each) for each in numbers for dtype in dtypes)
    return weight.code_type, weight.group_size, weight.shape, weight.input_order is None, fit


def check_quantized_products(
    kernels: Kernels[Any, Any, Any], samples: Iterable[QuantizedWeight]
) -> None:
    def results(each: Kernels[Any, Any, Any]) -> Results:
        for sample in samples:
            is_experts = len(sample.shape) == 3
            yield from (_experts_results if is_experts else _dense_results)(each, sample)

    compare_with_reference(kernels, results)


def _dense_results(kernels: Kernels[Any, Any, Any], weight: QuantizedWeight) -> Results:
    matrix, to_torch = kernels.pack(weight, None), kernels.to_torch
    for tokens in _TOKENS:
        out = kernels.linear(_inputs(kernels, tokens, weight), matrix)
        yield f"{weight.code_type} matrix product", to_torch(out)
    ids = kernels.from_torch(torch.arange(weight.shape[0], dtype=torch.int32).flip(0))
    yield f"{weight.code_type} embedding", to_torch(kernels.embed(ids, matrix))


def _experts_results(kernels: Kernels[Any, Any, Any], weight: QuantizedWeight) -> Results:
    """The sample is the first product. The second is unquantized, since its inputs would round."""
    count, inner, hidden = weight.shape[0], weight.shape[1] // 2, weight.shape[2]
    gate_up = kernels.pack_experts(weight.map(lambda each: each[:, : 2 * inner]), None)
    down = kernels.pack_experts(torch.eye(hidden, inner).repeat(count, 1, 1), None)
    experts: Experts[Any, Any] = Experts(count, gate_up, down, Activation.SILU)
    for tokens in _TOKENS:
        logits = ((torch.arange(tokens)[:, None] + torch.arange(count)) % 3).to(
            kernels.activation_dtype
        )
        routing = kernels.route(kernels.from_torch(logits), 1, True)
        out = kernels.run_experts(_inputs(kernels, tokens, weight), *routing, experts)
        yield f"{weight.code_type} experts", kernels.to_torch(out)


def _inputs(kernels: Kernels[Any, Any, Any], tokens: int, weight: QuantizedWeight) -> Any:
    """Inputs that stay exact when a back end rounds them to int8 or FP8."""
    width, generator = weight.shape[-1], torch.Generator().manual_seed(0)
    signs = torch.randint(-1, 2, (tokens, width), generator=generator)
    blocks = torch.arange(width) // 64 * (weight.input_order is None)
    x = signs / 2 ** ((torch.arange(tokens)[:, None] + blocks) % 3)
    return kernels.from_torch(x.to(kernels.activation_dtype))
