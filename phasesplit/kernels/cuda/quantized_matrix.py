"""How a quantized matrix is stored on a GPU, and the Triton functions that read a tile of it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from phasesplit.kernels.cuda.fp8 import decode_fp8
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
    """[rows, padded inputs] of int8, or for 4-bit codes [rows, padded inputs / 8] of int32."""
    thread_columns: int
    """How many consecutive columns one thread gives to a tensor core. It orders 4-bit codes."""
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
            "row_stride": self.codes.shape[1],
            "all_rows": len(self.codes),
            "CODE_TYPE": self.code_type.value,
            "GROUP_SIZE": self.group_size,
            "THREAD_COLUMNS": self.thread_columns,
            "BLOCK_INPUTS": block_inputs,
        }


def pack(
    weight: QuantizedWeight,
    bias: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    capability: int,
) -> QuantizedMatrix:
    outputs, inputs = weight.shape[-2:]
    weight = weight.map(lambda each: each.to(device).flatten(0, -2))
    codes = functional.pad(weight.codes, (0, -inputs % PADDED_INPUTS_MULTIPLE))
    padded_inputs, is_grouped = codes.shape[1], weight.scales.shape[1] > 1
    thread_columns = 2 if capability == 90 else 4  # As Triton chooses. Any value is correct.
    if weight.code_type == CodeType.INT4:
        codes += 8
    if weight.code_type in (CodeType.INT4, CodeType.FP4):
        codes = _pack_words(codes, thread_columns)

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
        thread_columns,
        row_scales.contiguous(),
        group_size,
        scales,
        offsets,
        None if weight.input_order is None else weight.input_order.to(device),
        None if bias is None else bias.to(device, dtype, copy=True).contiguous(),
    )


def _pack_words(codes: Tensor, thread_columns: int) -> Tensor:
    """Pack each run of 32 codes into four words, so that a word has what one thread multiplies.

    Four threads take turns along a row, `thread_columns` at a time. So a thread has four pairs of
    adjacent columns, and pair `i` is the bits from `4 * i` of both halves of its word. As in
    Marlin, a tile then goes to the tensor cores with no exchange between threads.
    """
    by_turn = codes.view(len(codes), -1, 8 // thread_columns, 4, thread_columns)
    pairs = by_turn.transpose(2, 3).reshape(len(codes), -1, 4, 2)
    octets = torch.stack([pairs[:, :, i] | (pairs[:, :, i + 1] << 4) for i in (0, 2)], dim=-1)
    return octets.flatten(1).view(torch.int32)


@triton.jit
def _decode_pair(words: tl.tensor, CODE_TYPE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Decode the low four bits of both halves of each word at once, as a new last dimension."""
    MANTISSA_BITS: tl.constexpr = dtype.fp_mantissa_width
    if CODE_TYPE == "int4":
        # From 2 ** MANTISSA_BITS on, consecutive floats are consecutive integers.
        POWER: tl.constexpr = (dtype.exponent_bias + MANTISSA_BITS) << MANTISSA_BITS
        bits = (words & 0x000F000F) | (POWER * 0x00010001)
    else:
        bits = ((words & 0x00070007) << (MANTISSA_BITS - 1)) | ((words & 0x00080008) << 12)
    pair = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(dtype, bitcast=True)
    if CODE_TYPE == "int4":
        pair -= tl.full((), (1 << MANTISSA_BITS) + 8, dtype)
    else:
        pair *= tl.full((), 2.0 ** (dtype.exponent_bias - 1), dtype)  # E2M1's bias is 1.
    return pair


@triton.jit
def _decode_words(
    words: tl.tensor, CODE_TYPE: tl.constexpr, THREAD_COLUMNS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The inverse of `_pack_words`. Its joins and its permutation only rename registers."""
    HALF: tl.constexpr = tl.float16 if dtype == tl.float32 else dtype
    runs = tl.reshape(words, (words.shape[0], words.shape[1] // 4, 4))
    even = tl.join(_decode_pair(runs, CODE_TYPE, HALF), _decode_pair(runs >> 8, CODE_TYPE, HALF))
    odd = tl.join(
        _decode_pair(runs >> 4, CODE_TYPE, HALF), _decode_pair(runs >> 12, CODE_TYPE, HALF)
    )
    # [row, run, word, half of the word, high bit of the pair's index, its low bit]
    values = tl.join(even, odd)
    if THREAD_COLUMNS == 2:
        values = tl.permute(values, (0, 1, 4, 5, 2, 3))
    else:
        values = tl.permute(values, (0, 1, 4, 2, 5, 3))
    return tl.reshape(values, (words.shape[0], 8 * words.shape[1])).to(dtype)


@triton.jit
def load_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_stride: tl.tensor,
    all_rows: tl.tensor,
    rows: tl.tensor,
    in_bounds: tl.tensor,
    first: tl.tensor,
    dtype: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Dequantize BLOCK_INPUTS columns of `rows`, from column `first`, but for the row scales."""
    PACKING: tl.constexpr = 8 if weight.dtype.element_ty == tl.int32 else 1
    start = tl.multiple_of(first // PACKING, BLOCK_INPUTS // PACKING)
    columns = start + tl.arange(0, BLOCK_INPUTS // PACKING)
    sources = weight + rows.to(tl.int64)[:, None] * row_stride + columns[None, :]
    codes = tl.load(sources, in_bounds[:, None], 0)
    if PACKING > 1:
        tile = _decode_words(codes, CODE_TYPE, THREAD_COLUMNS, dtype)
    elif CODE_TYPE == "fp8":
        tile = decode_fp8(codes, dtype)
    else:
        # Faster than the conversion instruction. Near 3 * 2 ** 22, floats are one apart.
        floats = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True)
        tile = (floats - 3.0 * 2**22).to(dtype)
    if scales is not None:
        # The largest power of two, up to 32, that divides a group. Each run has one scale.
        RUN: tl.constexpr = (GROUP_SIZE | 32) & -(GROUP_SIZE | 32)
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
    row_stride: tl.tensor,
    all_rows: tl.tensor,
    rows: tl.tensor,
    in_bounds: tl.tensor,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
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
            weight, scales, offsets, row_stride, all_rows, rows, in_bounds, first, x.dtype,
            CODE_TYPE, GROUP_SIZE, THREAD_COLUMNS, BLOCK_INPUTS,
        )  # fmt: skip
        acc = tl.dot(tile, x, acc, input_precision="ieee")
    return tl.trans(acc * tl.load(row_scales + rows, in_bounds, 0)[:, None])
