"""A quantized matrix between the checkpoint and a back end, in one form for every format.

Loaders unpack a format into it without changing a value, and `Kernels.pack` stores it at its real
size. So a new format needs a loader and no kernel. Only the matrix that is being loaded, or one
layer's experts, is in this form.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class CodeType(StrEnum):
    """What the byte that stands for one weight means."""

    INT4 = "int4"
    """A signed integer from -8 to 7."""
    INT8 = "int8"
    """A signed integer. Formats of 5 and 6 bits use this too."""
    FP4 = "fp4"
    """The bits of an E2M1 float, from 0 to 15."""
    FP8 = "fp8"
    """The bits of a `torch.float8_e4m3fn`."""


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is its code's value times its group's scale, plus its group's offset.

    A group is `group_size` consecutive columns of one row. The last may be shorter. Every tensor
    may have a leading dimension of experts.
    """

    code_type: CodeType
    codes: torch.Tensor
    """int8, [outputs, inputs]."""
    scales: torch.Tensor
    """float32, [outputs, groups]."""
    group_size: int
    offsets: torch.Tensor | None = None
    """float32, [outputs, groups]. None for a symmetric format."""
    input_order: torch.Tensor | None = None
    """For GPTQ's activation order: the input that each column multiplies. int64, [inputs]."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> torch.Tensor:
        """Return the weights in float32, with the columns in the order of the inputs."""
        if self.code_type == CodeType.FP8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.code_type == CodeType.FP4:
            magnitudes = torch.tensor(_FP4_MAGNITUDES, device=self.codes.device)
            values = torch.cat([magnitudes, -magnitudes])[self.codes.int()]
        else:
            values = self.codes.float()
        groups = torch.arange(self.shape[-1], device=values.device) // self.group_size
        values *= self.scales[..., groups]
        if self.offsets is not None:
            values += self.offsets[..., groups]
        return values if self.input_order is None else values[..., self.input_order.argsort()]

    def with_group_size(self, size: int) -> "QuantizedWeight":
        """The same weights in smaller groups. `size` must divide a group, if a row has several."""
        if size == self.group_size:
            return self
        groups = torch.arange(0, self.shape[-1], size) // self.group_size
        offsets = None if self.offsets is None else self.offsets[..., groups]
        return replace(self, scales=self.scales[..., groups], offsets=offsets, group_size=size)

    def map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedWeight":
        """Apply `convert` to every tensor that has a row for each output."""
        offsets = None if self.offsets is None else convert(self.offsets)
        return replace(
            self, codes=convert(self.codes), scales=convert(self.scales), offsets=offsets
        )


Weight = torch.Tensor | QuantizedWeight
"""A matrix as it was loaded: [outputs, inputs], or [experts, outputs, inputs]."""


def dequantize(weight: Weight) -> torch.Tensor:
    return weight if isinstance(weight, torch.Tensor) else weight.dequantize()


def select_rows(weight: Weight, rows: slice | torch.Tensor) -> Weight:
    if isinstance(weight, torch.Tensor):
        return weight[..., rows, :]
    return weight.map(lambda each: each[..., rows, :].clone())  # A view would keep the rest alive.


def select_columns(weight: Weight, columns: range) -> Weight:
    if len(columns) == weight.shape[-1]:
        return weight
    if isinstance(weight, torch.Tensor) or weight.input_order is not None:
        return dequantize(weight)[..., columns.start : columns.stop]
    codes = weight.codes[..., columns.start : columns.stop].clone()
    if weight.scales.shape[-1] == 1 and columns:
        return replace(weight, codes=codes, group_size=len(columns))
    size = math.gcd(weight.group_size, columns.start)
    weight = weight.with_group_size(size)
    groups = slice(columns.start // size, -(-columns.stop // size))
    return replace(weight.map(lambda each: each[..., groups].clone()), codes=codes)


def scale_rows(weight: Weight, factors: torch.Tensor) -> Weight:
    """`factors` is float32, and broadcasts against [outputs, 1]."""
    if isinstance(weight, torch.Tensor):
        return weight * factors
    factors = factors.to(weight.scales.device)
    offsets = None if weight.offsets is None else weight.offsets * factors
    return replace(weight, scales=weight.scales * factors, offsets=offsets)


def concat_rows(parts: Sequence[Weight]) -> Weight:
    """Merge matrices that have the same inputs.

    Integer formats that differ are widened to one that holds them all. Other mixes are dequantized.
    """
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(quantized) < len(parts) or not (code_type := _common_code_type(quantized)):
        return torch.cat([dequantize(part) for part in parts], dim=-2)
    grouped = [part.group_size for part in quantized if part.scales.shape[-1] > 1]
    size = math.gcd(*grouped) or parts[0].shape[-1]
    quantized = [part.with_group_size(size) for part in quantized]
    offsets = None
    if any(part.offsets is not None for part in quantized):
        offsets = torch.cat(
            [torch.zeros_like(p.scales) if p.offsets is None else p.offsets for p in quantized], -2
        )
    codes = torch.cat([part.codes for part in quantized], dim=-2)
    scales = torch.cat([part.scales for part in quantized], dim=-2)
    return QuantizedWeight(code_type, codes, scales, size, offsets, quantized[0].input_order)


def split_into_experts(weight: Weight, experts: int) -> Weight:
    """View [experts x outputs, inputs] as [experts, outputs, inputs]."""
    if isinstance(weight, torch.Tensor):
        return torch.unflatten(weight, 0, (experts, -1))
    return weight.map(lambda each: each.unflatten(0, (experts, -1)))


def _common_code_type(parts: Sequence[QuantizedWeight]) -> CodeType | None:
    orders = [None if part.input_order is None else part.input_order.tolist() for part in parts]
    if any(order != orders[0] for order in orders):
        return None
    types = {part.code_type for part in parts}
    if types == {CodeType.INT4, CodeType.INT8}:
        return CodeType.INT8
    return types.pop() if len(types) == 1 else None
