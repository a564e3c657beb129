"""Matrix products and embedding lookups with a `QuantizedMatrix`.

| Rows of activations | Bound by | Method |
|---|---|---|
| Few | Reading the weights | One kernel dequantizes tiles in registers, and multiplies them |
| Many | Arithmetic | Dequantize into a scratch buffer, and call cuBLAS |
| Many, in FP8 | Arithmetic | Quantize the activations too, and use the FP8 tensor cores |

The choice and the grids depend only on shapes, so all three can be captured in a CUDA graph.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from phasesplit.kernels.cuda.fp8 import FP8_MAX, encode_fp8
from phasesplit.kernels.cuda.quantized_matrix import (
    PADDED_INPUTS_MULTIPLE,
    QuantizedMatrix,
    load_tile,
    multiply_tile,
)
from phasesplit.kernels.quantized_weight import CodeType


class _Tile(NamedTuple):
    max_tokens: int
    rows: int
    outputs: int
    input_bytes: int
    warps: int
    stages: int
    programs_per_sm: int
    """The inputs are split among programs until there are about this many for each SM."""


_TILES = (
    _Tile(
        max_tokens=16, rows=16, outputs=64, input_bytes=256, warps=4, stages=4, programs_per_sm=4
    ),
    _Tile(
        max_tokens=512, rows=64, outputs=128, input_bytes=128, warps=4, stages=3, programs_per_sm=2
    ),
)
_MAX_WEIGHT_ONLY_FP8_TOKENS = 64
_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 256
_SCRATCH_BYTES = 128 << 20
_DEQUANTIZED_ROWS = 32


class QuantizedLinear:
    def __init__(self, multiprocessors: int, capability: int, counters: Tensor) -> None:
        """`counters` is int32 zeros, and every launch leaves it so."""
        self._multiprocessors, self._capability = multiprocessors, capability
        self._counters = counters
        self._warmed_up: set[tuple[object, ...]] = set()

    def __call__(self, x: Tensor, matrix: QuantizedMatrix) -> Tensor:
        x = matrix.in_column_order(x)
        if len(x) > _MAX_WEIGHT_ONLY_FP8_TOKENS and self._suits_fp8_cores(matrix, x.dtype):
            return multiply_in_fp8(x, matrix)
        if tile := next((each for each in _TILES if len(x) <= each.max_tokens), None):
            return self._multiply_fused(x, matrix, tile)
        return _multiply_dequantized(x, matrix)

    def warm_up(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> None:
        """Compile each method's kernels for this kind of matrix, so that no request waits."""
        kind = tuple(each.shape if isinstance(each, Tensor) else each for each in matrix)
        if kind not in self._warmed_up:
            self._warmed_up.add(kind)
            for tokens in (1, *(tile.max_tokens + 1 for tile in _TILES)):
                self(matrix.codes.new_zeros(tokens, matrix.inputs, dtype=dtype), matrix)

    def _suits_fp8_cores(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> bool:
        """Whether `torch._scaled_mm` takes the matrix, with a scale for each row."""
        is_scaled_by_row = matrix.code_type == CodeType.FP8 and matrix.scales is None
        is_supported = self._capability >= 89 and dtype == torch.bfloat16
        return is_scaled_by_row and is_supported and matrix.outputs % 16 == 0

    def _multiply_fused(self, x: Tensor, matrix: QuantizedMatrix, tile: _Tile) -> Tensor:
        tokens, outputs, block_inputs = len(x), matrix.outputs, tile.input_bytes // x.itemsize
        tiles = cdiv(tokens, tile.rows), cdiv(outputs, tile.outputs)
        wanted = tile.programs_per_sm * self._multiprocessors // (tiles[0] * tiles[1])
        splits = max(1, min(wanted, _MAX_SPLITS, matrix.inputs // _MIN_SPLIT_INPUTS))
        split_inputs = cdiv(matrix.inputs, splits * block_inputs) * block_inputs
        splits = cdiv(matrix.inputs, split_inputs)
        out = x.new_empty(tokens, outputs)
        multiply_quantized[*tiles, splits](
            x,
            matrix.bias,
            out,
            x.new_empty((splits, tokens, outputs) if splits > 1 else 1, dtype=torch.float32),
            self._counters,
            tokens,
            matrix.inputs,
            outputs,
            split_inputs,
            **matrix.kernel_arguments(block_inputs),
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out


def embed(token_ids: Tensor, table: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    rows = table.codes.new_empty(len(token_ids), table.inputs, dtype=dtype)
    _dequantize(table, token_ids, 0, rows)
    if table.input_order is None:
        return rows
    return torch.empty_like(rows).index_copy_(1, table.input_order, rows)


def multiply_in_fp8(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """W8A8, with a scale for each token."""
    codes = x.new_empty(len(x), matrix.padded_inputs, dtype=torch.uint8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    quantize_rows[(len(x),)](x, codes, scales, matrix.inputs, matrix.padded_inputs, 2048)
    return torch._scaled_mm(
        codes.view(torch.float8_e4m3fn),
        matrix.codes.view(torch.float8_e4m3fn).T,
        scales,
        matrix.row_scales[None],
        matrix.bias,
        out_dtype=x.dtype,
    )


def _multiply_dequantized(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """A large matrix goes in equal slices of outputs, which bounds the scratch buffer."""
    outputs = matrix.outputs
    slices = cdiv(outputs * matrix.inputs * x.itemsize, _SCRATCH_BYTES)
    step = min(cdiv(outputs, slices * 128) * 128, outputs)
    out, scratch = x.new_empty(len(x), outputs), x.new_empty(step, matrix.inputs)
    for first in range(0, outputs, step):
        own, weights = slice(first, first + step), scratch[: outputs - first]
        _dequantize(matrix, None, first, weights)
        torch.mm(x, weights.T, out=out[:, own])
    return out if matrix.bias is None else out.add_(matrix.bias)


def _dequantize(matrix: QuantizedMatrix, ids: Tensor | None, first_row: int, out: Tensor) -> None:
    grid = cdiv(len(out), _DEQUANTIZED_ROWS), matrix.padded_inputs // PADDED_INPUTS_MULTIPLE
    dequantize_rows[grid](
        ids,
        out,
        first_row,
        len(out),
        matrix.inputs,
        **matrix.kernel_arguments(PADDED_INPUTS_MULTIPLE),
        BLOCK_ROWS=_DEQUANTIZED_ROWS,
    )


# `tokens` varies between steps. Specializing on its value would cause recompilation.
@triton.jit(do_not_specialize=["tokens"])
def multiply_quantized(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    finished_splits: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    split_inputs: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_stride: tl.tensor,
    all_rows: tl.tensor,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Each program computes one tile of the output over one split of the inputs (split-K).

    The last split to finish sums them all in order, so the result is the same in every run.
    """
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_real, in_bounds, start = rows < tokens, columns < outputs, split * split_inputs
    acc = multiply_tile(
        x + rows * inputs, is_real, inputs, start, tl.minimum(start + split_inputs, inputs),
        weight, row_scales, scales, offsets, row_stride, all_rows, columns, in_bounds,
        CODE_TYPE, GROUP_SIZE, THREAD_COLUMNS, BLOCK_INPUTS,
    )  # fmt: skip
    if bias is not None:
        acc += tl.load(bias + columns, in_bounds & (split == 0), 0).to(tl.float32)[None, :]
    places, mask = rows[:, None] * outputs + columns[None, :], is_real[:, None] & in_bounds[None, :]
    if splits == 1:
        tl.store(out + places, acc, mask)
    else:
        tl.store(partials + split * tokens * outputs + places, acc, mask)
        tl.debug_barrier()  # All stores must finish before the counter is incremented.
        counter = finished_splits + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            tl.store(counter, 0)
            total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
            for each in range(splits):
                # Other multiprocessors wrote these, so the loads bypass the L1 cache.
                sources = partials + each * tokens * outputs + places
                total += tl.load(sources, mask, 0, cache_modifier=".cg")
            tl.store(out + places, total, mask)


@triton.jit(do_not_specialize=["first_row", "count"], do_not_specialize_on_alignment=["ids"])
def dequantize_rows(
    ids: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_stride: tl.tensor,
    all_rows: tl.tensor,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Write `count` rows: those that `ids` lists, or if it is None, those from `first_row` on."""
    places = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_real, first = places < count, tl.program_id(1) * BLOCK_INPUTS
    rows = first_row + places if ids is None else tl.load(ids + places, is_real, 0)
    tile = load_tile(
        weight, scales, offsets, row_stride, all_rows, rows, is_real, first, out.dtype.element_ty,
        CODE_TYPE, GROUP_SIZE, THREAD_COLUMNS, BLOCK_INPUTS,
    )  # fmt: skip
    tile = tile.to(tl.float32) * tl.load(row_scales + rows, is_real, 0)[:, None]
    columns = first + tl.arange(0, BLOCK_INPUTS)[None, :]
    targets = out + places.to(tl.int64)[:, None] * inputs + columns
    tl.store(targets, tile, is_real[:, None] & (columns < inputs))


@triton.jit
def quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    padded_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Scale each row to FP8's range, and round it. One program per token."""
    token = tl.program_id(0).to(tl.int64)
    largest = tl.full((BLOCK,), 1e-20, tl.float32)  # A row of zeros needs a scale too.
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + token * width + columns, columns < width, 0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.max(largest) / FP8_MAX
    tl.store(scales + token, scale)
    for first in range(0, padded_width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + token * width + columns, columns < width, 0).to(tl.float32)
        targets = codes + token * padded_width + columns
        tl.store(targets, encode_fp8(values / scale), columns < padded_width)
