"""The matrix product for a few rows, whose time is that of reading the weights once."""

from __future__ import annotations

import triton
import triton.language as tl

from phasesplit.kernels.cuda import pdl


@triton.jit
def _prefetch(pointers: tl.tensor, size_bytes: tl.tensor) -> None:
    """Start to copy `size_bytes` from each pointer into the L2 cache. Needs capability 9.0."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [pointers, size_bytes],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["rows"])
def skinny_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    prefetch_inputs: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> None:
    """out = x @ weight.T + bias. A program computes BLOCK_OUTPUTS columns of every row."""
    columns = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    weight_rows = weight + tl.minimum(columns, outputs - 1).to(tl.int64)[:, None] * inputs
    if PDL:
        if prefetch_inputs > 0 and tl.program_id(0) < 1056:
            PIECES: tl.constexpr = 128 // BLOCK_OUTPUTS
            piece = prefetch_inputs // PIECES
            _prefetch(weight_rows + tl.arange(0, PIECES)[None, :] * piece, piece * 2)
    pdl.wait(PDL)
    if EARLY:
        pdl.launch_next(PDL)
    row_ids = tl.arange(0, BLOCK_ROWS)[None, :]
    if BLOCK_ROWS == 1:
        sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_INPUTS), tl.float32)
        for first in tl.range(0, inputs, BLOCK_INPUTS, num_stages=None):
            depths = first + tl.arange(0, BLOCK_INPUTS)[None, :]
            weights = tl.load(
                weight_rows + depths, depths < inputs, 0, eviction_policy="evict_first"
            )
            sums += weights.to(tl.float32) * tl.load(x + depths, depths < inputs, 0).to(tl.float32)
        pdl.launch_next(PDL)
        total = tl.sum(sums, 1, keep_dims=True)
    else:
        total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
        for first in range(0, inputs, BLOCK_INPUTS):
            depths = first + tl.arange(0, BLOCK_INPUTS)
            inside = depths < inputs
            weights = tl.load(weight_rows + depths[None, :], inside[None, :], 0)
            values = tl.load(
                x + row_ids * inputs + depths[:, None], inside[:, None] & (row_ids < rows), 0
            )
            total = tl.dot(weights, values, total, input_precision="ieee")
        pdl.launch_next(PDL)
    is_output = (columns < outputs)[:, None]
    if bias is not None:
        total += tl.load(bias + columns[:, None], is_output, 0).to(tl.float32)
    tl.store(out + row_ids * outputs + columns[:, None], total, is_output & (row_ids < rows))
