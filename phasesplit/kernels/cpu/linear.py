"""Matrix products against weights that were packed into strips when they were loaded."""

import numba
import numpy as np
from numba import types

from phasesplit.kernels.cpu.int8 import Int8Product
from phasesplit.kernels.cpu.jit import Floats, Ints, Stored, kernel, parallel_kernel
from phasesplit.kernels.cpu.primitives import at, put, widen
from phasesplit.kernels.cpu.tile import (
    STRIP_COLUMNS,
    TILE_COLUMNS,
    TILE_PANELS,
    TILE_ROWS,
    Product,
    as_function,
)

# The rows that stay in cache while the weights pass by once.
_BLOCK_ROWS = 16 * TILE_ROWS
_multiply_tile = as_function(lambda weight: Int8Product if weight == types.uint8 else Product)


@kernel
def multiply(x: Stored, weights: Stored, out: Floats, part: int, parts: int) -> None:
    """Compute one of `parts` shares of the columns of out = x W."""
    rows, inputs = x.shape
    steps, outputs = weights.shape[1], out.shape[1]
    tiles = outputs // TILE_COLUMNS
    tile_size = weights.size // tiles
    for block in range(0, rows, _BLOCK_ROWS):
        block_end = min(block + _BLOCK_ROWS, rows)
        for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
            for row in range(block, block_end, TILE_ROWS):
                _multiply_tile(
                    at(out, row * outputs + tile * TILE_COLUMNS),
                    outputs,
                    at(x, row * inputs),
                    inputs,
                    min(TILE_ROWS, block_end - row),
                    at(weights, tile * tile_size),
                    TILE_PANELS,
                    steps,
                    tile_size,
                )


@parallel_kernel
def multiply_in_parallel(x: Stored, weights: Stored, out: Floats, parts: int) -> None:
    for part in numba.prange(parts):
        multiply(x, weights, out, numba.int64(part), parts)


@kernel
def round_to_bfloat16(x: Floats) -> Stored:
    out = np.empty(x.shape, np.uint16)
    source, target = at(x, 0), at(out, 0)
    for index in range(x.size):
        put(target, index, source[index])
    return out


@kernel
def unpack_rows(row_ids: Ints, weights: Stored, inputs: int) -> Floats:
    """Read rows of the original matrix, so that tied embeddings need no second copy."""
    out = np.empty((len(row_ids), inputs), np.float32)
    depths = weights.shape[3]
    for index, row in enumerate(row_ids):
        for column in range(inputs):
            stored = weights[
                row // STRIP_COLUMNS, column // depths, row % STRIP_COLUMNS, column % depths
            ]
            out[index, column] = widen(stored)
    return out
