"""How a quantized matrix is stored on a GPU, and the Triton functions that read a tile of it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from phasesplit.kernels.cuda.small_floats import as_bits, decode_fp4, decode_fp8
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight

PADDED_INPUTS_MULTIPLE = 128
"""Rows are padded to this, so that every row is aligned and no tile reads past its end."""


class QuantizedMatrix(NamedTuple):
    """A weight is (its code's value * its group's scale + its group's offset) * its row's scale.

    Group scales and offsets are in the activations' dtype, so that a tile is dequantized in that
    dtype. The float32 row scale keeps them in float16's range, and is applied to a product's sums.
    The rows of all experts are stacked.
    """

    code_type: CodeType
    outputs: int
    inputs: int
    codes: Tensor
    """int8, [rows, bytes]. Of two 4-bit codes, the first is the low half of their byte."""
    row_scales: Tensor
    group_size: int
    scales: Tensor | None
    """[groups, rows]. None if a row is one group and has no offset."""
    offsets: Tensor | None
    input_order: Tensor | None
    bias: Tensor | None

    @property
    def padded_inputs(self) -> int:
        return self.inputs + -self.inputs % PADDED_INPUTS_MULTIPLE

    def in_column_order(self, x: Tensor) -> Tensor:
        """Return `x` contiguous, with each input in the column whose weights multiply it."""
        return x.contiguous() if self.input_order is None else x.index_select(1, self.input_order)

    def kernel_arguments(self, block_inputs: int) -> dict[str, Any]:
        """The arguments that a kernel passes on to `load_tile`, and the row scales."""
        return {
            "weight": self.codes,
            "row_scales": self.row_scales,
            "scales": self.scales,
            "offsets": self.offsets,
            "row_bytes": self.codes.shape[1],
            "all_rows": len(self.codes),
            "CODE_TYPE": self.code_type.value,
            "GROUP_SIZE": self.group_size,
            "RUN": math.gcd(self.group_size, block_inputs),
            "BLOCK_INPUTS": block_inputs,
        }


def pack(
    weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
) -> QuantizedMatrix:
    outputs, inputs = weight.shape[-2:]
    weight = weight.map(lambda each: each.to(device).flatten(0, -2))
    codes = functional.pad(weight.codes, (0, -inputs % PADDED_INPUTS_MULTIPLE))
    padded_inputs, is_grouped = codes.shape[1], weight.scales.shape[1] > 1
    if weight.code_type == CodeType.INT4:
        codes += 8
    if weight.code_type in (CodeType.INT4, CodeType.FP4):
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)

    row_scales, group_size, scales, offsets = weight.scales[:, 0].clone(), 0, None, None
    if is_grouped or weight.offsets is not None:
        group_size = weight.group_size if is_grouped else padded_inputs
        largest = weight.scales.abs().amax(1)
        if weight.offsets is not None:
            largest = largest.maximum(weight.offsets.abs().amax(1))
        # A power of two, so that dividing by it rounds nothing.
        row_scales = torch.exp2(largest.clamp(min=2.0**-100).log2().floor())

        def by_group(values: Tensor) -> Tensor:
            padding = cdiv(padded_inputs, group_size) - values.shape[1]
            return functional.pad(values.T / row_scales, (0, 0, 0, padding)).to(dtype).contiguous()

        scales = by_group(weight.scales)
        offsets = None if weight.offsets is None else by_group(weight.offsets)
    return QuantizedMatrix(
        weight.code_type,
        outputs,
        inputs,
        codes.contiguous(),
        row_scales.contiguous(),
        group_size,
        scales,
        offsets,
        None if weight.input_order is None else weight.input_order.to(device),
        None if bias is None else bias.to(device, dtype, copy=True).contiguous(),
    )


@triton.jit
def _decode_int4(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return codes - 8, for codes from 0 to 15, without the slow conversion instruction.

    From 2 ** (mantissa bits) on, consecutive floats are consecutive integers.
    """
    MANTISSA_BITS: tl.constexpr = dtype.fp_mantissa_width
    bits = as_bits(codes, dtype) | ((dtype.exponent_bias + MANTISSA_BITS) << MANTISSA_BITS)
    return bits.to(dtype, bitcast=True) - tl.full((), (1 << MANTISSA_BITS) + 8, dtype)


@triton.jit
def load_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_bytes: tl.tensor,
    all_rows: tl.tensor,
    rows: tl.tensor,
    in_bounds: tl.tensor,
    first: tl.tensor,
    dtype: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Dequantize BLOCK_INPUTS columns of `rows`, from column `first`, but for the row scales.

    RUN divides both GROUP_SIZE and BLOCK_INPUTS, so each run of that many columns has one scale.
    """
    CODES_PER_BYTE: tl.constexpr = 2 if CODE_TYPE == "int4" or CODE_TYPE == "fp4" else 1  # noqa: PLR1714
    start = tl.multiple_of(first // CODES_PER_BYTE, BLOCK_INPUTS // CODES_PER_BYTE)
    columns = start + tl.arange(0, BLOCK_INPUTS // CODES_PER_BYTE)
    sources = weight + rows.to(tl.int64)[:, None] * row_bytes + columns[None, :]
    codes = tl.load(sources, in_bounds[:, None], 0)
    if CODE_TYPE == "int4":
        tile = tl.interleave(_decode_int4(codes & 15, dtype), _decode_int4((codes >> 4) & 15, dtype))
    elif CODE_TYPE == "fp4":
        tile = tl.interleave(decode_fp4((codes << 4) >> 4, dtype), decode_fp4(codes >> 4, dtype))
    elif CODE_TYPE == "fp8":
        tile = decode_fp8(codes, dtype)
    else:
        tile = codes.to(dtype)
    if scales is not None:
        groups = (first + RUN * tl.arange(0, BLOCK_INPUTS // RUN)) // GROUP_SIZE
        places = rows[:, None] + groups[None, :] * all_rows
        runs = tl.reshape(tile, (rows.shape[0], BLOCK_INPUTS // RUN, RUN))
        runs *= tl.load(scales + places, in_bounds[:, None], 0)[:, :, None]
        if offsets is not None:
            runs += tl.load(offsets + places, in_bounds[:, None], 0)[:, :, None]
        tile = tl.reshape(runs, (rows.shape[0], BLOCK_INPUTS))
    return tile


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    is_real: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_bytes: tl.tensor,
    all_rows: tl.tensor,
    rows: tl.tensor,
    in_bounds: tl.tensor,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Return float32 [`x_rows`, the matrix's `rows`]: their products over columns [start, end).

    `x_rows` points to each row of activations. The weights are the left operand, which is the only
    one that Hopper's tensor cores can read from registers.
    """
    acc = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    for first in range(start, end, BLOCK_INPUTS):
        depths = tl.multiple_of(first, BLOCK_INPUTS) + tl.arange(0, BLOCK_INPUTS)[:, None]
        x = tl.load(x_rows[None, :] + depths, is_real[None, :] & (depths < inputs), 0)
        tile = load_tile(
            weight, scales, offsets, row_bytes, all_rows, rows, in_bounds, first, x.dtype,
            CODE_TYPE, GROUP_SIZE, RUN, BLOCK_INPUTS,
        )  # fmt: skip
        acc = tl.dot(tile, x, acc, input_precision="ieee")
    return tl.trans(acc * tl.load(row_scales + rows, in_bounds, 0)[:, None])
