"""Matrix products (GEMM) against weights that `packing` laid out in strips at load time."""

from numba import types

from phasesplit.kernels.cpu import amx
from phasesplit.kernels.cpu.jit import Floats, Ints, Pointer, Stored, kernel
from phasesplit.kernels.cpu.parallel.launch import Task
from phasesplit.kernels.cpu.primitives import at, depths_in_word, put, widen
from phasesplit.kernels.cpu.products.int8 import Int8Product
from phasesplit.kernels.cpu.tile import (
    STRIP_COLUMNS,
    TILE_COLUMNS,
    TILE_PANELS,
    TILE_ROWS,
    Product,
    as_function,
)

TASK_ROWS = 16 * TILE_ROWS
"""The input rows in one task. They stay in the processor's cache while the weights stream past."""
SCRATCH_FLOATS = amx.TILE_ROWS * TILE_COLUMNS
_AMX_PREFETCH_DISTANCE_WEIGHTS = 4096
"""How far ahead an AMX product prefetches when its task has a single row tile, as in decode.

Such a task reads its strip only once, so it prefetches within that strip: 4096 weights are 8 KiB,
or two iterations of `amx.multiply`. The value has not been tuned.
"""
_multiply_tile = as_function(lambda weight: Int8Product if weight == types.uint8 else Product)


def multiply(
    task: Task,
    x: Stored,
    x_stride: int,
    weights: Stored,
    steps: int,
    bias: Floats,
    has_bias: bool,
    out: Floats,
    outputs: int,
) -> None:
    """Compute one task's block of out = x W + bias: up to TASK_ROWS rows by TILE_COLUMNS."""
    first_column = task.column * TILE_COLUMNS
    columns = min(TILE_COLUMNS, outputs - first_column)
    tile_weights = TILE_COLUMNS * steps * depths_in_word(weights)
    # A tile is always stored whole, so one that overhangs `out` or needs a bias goes through
    # scratch.
    is_direct = columns == TILE_COLUMNS and not has_bias
    for first_row in range(task.first_row, task.end_row, TILE_ROWS):
        rows = min(TILE_ROWS, task.end_row - first_row)
        target = at(out, first_row * outputs + first_column)
        _multiply_tile(
            target if is_direct else task.scratch,
            outputs if is_direct else TILE_COLUMNS,
            at(x, first_row * x_stride),
            x_stride,
            rows,
            at(weights, task.column * tile_weights),
            TILE_PANELS,
            steps,
            tile_weights,
        )
        if not is_direct:
            _copy_tile(
                task.scratch, rows, columns, at(bias, first_column), has_bias, target, outputs
            )


def multiply_amx(
    task: Task,
    x: Stored,
    x_stride: int,
    weights: Stored,
    steps: int,
    bias: Floats,
    has_bias: bool,
    out: Floats,
    outputs: int,
) -> None:
    """The same as `multiply`, with AMX instructions."""
    first_column, depth = task.column * TILE_COLUMNS, 2 * steps
    columns = min(TILE_COLUMNS, outputs - first_column)
    strip = at(weights, first_column * depth)
    is_direct = columns == TILE_COLUMNS and not has_bias
    # With several row tiles, each prefetches an equal part of the next strip, so that memory stays
    # busy. A strip has TILE_COLUMNS cache lines for every 32 depths.
    tiles = -(-(task.end_row - task.first_row) // amx.TILE_ROWS)
    lines = -(-TILE_COLUMNS // tiles)
    ahead = at(strip, TILE_COLUMNS * depth if tiles > 1 else _AMX_PREFETCH_DISTANCE_WEIGHTS)
    for tile in range(tiles):
        first_row = task.first_row + tile * amx.TILE_ROWS
        rows = min(amx.TILE_ROWS, task.end_row - first_row)
        if tile == 0 or rows < amx.TILE_ROWS:
            amx.configure(rows)
        target = at(out, first_row * outputs + first_column)
        amx.multiply(
            target if is_direct else task.scratch,
            outputs if is_direct else TILE_COLUMNS,
            at(x, first_row * x_stride),
            x_stride,
            strip,
            depth,
            at(ahead, tile * lines * depth),
            lines,
        )
        if not is_direct:
            _copy_tile(
                task.scratch, rows, columns, at(bias, first_column), has_bias, target, outputs
            )


@kernel
def _copy_tile(
    tile: Pointer, rows: int, columns: int, bias: Pointer, has_bias: bool, out: Pointer, stride: int
) -> None:
    for row in range(rows):
        sums, target = at(tile, row * TILE_COLUMNS), at(out, row * stride)
        for index in range(columns):
            target[index] = sums[index] + bias[index] if has_bias else sums[index]


def convert_rows(task: Task, x: Floats, width: int, out: Stored, padded_width: int) -> None:
    """Copy rows into the type of `out`, and pad them with zeros."""
    for row in range(task.first_row, task.end_row):
        source, target = at(x, row * width), at(out, row * padded_width)
        for index in range(width):
            put(target, index, source[index])
        for index in range(width, padded_width):
            target[index] = 0


def unpack_rows(
    task: Task, row_ids: Ints, weights: Stored, steps: int, out: Floats, inputs: int
) -> None:
    """Read rows of the original matrix, so that tied embeddings need no second copy."""
    depths = depths_in_word(weights)
    for index in range(task.first_row, task.end_row):
        strip, lane = divmod(row_ids[index], STRIP_COLUMNS)
        for column in range(inputs):
            word = (strip * steps + column // depths) * STRIP_COLUMNS + lane
            out[index * inputs + column] = widen(weights[word * depths + column % depths])
