"""Paged attention. Prefill and decode take the same path, so they give the same bits."""

import numba
import numpy as np

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu.jit import Floats, Ints, Stored, kernel, parallel_kernel
from phasesplit.kernels.cpu.primitives import LANES, at, exp, largest_of, total_of
from phasesplit.kernels.cpu.tile import TILE_ROWS, PagedProduct, PlainProduct, as_function

_PREFETCH_BLOCKS = 2
_multiply_paged = as_function(lambda _: PagedProduct)
_accumulate = as_function(lambda _: PlainProduct)


@kernel
def _oldest(position: int, window: int) -> int:
    return max(position + 1 - window, 0) if window else 0


@kernel
def _exponentiate(
    scores: Floats, row: int, start: int, end: int, length: int, scale: float
) -> float:
    """Turn scores into unnormalised weights and return their sum. Hidden tokens weigh zero."""
    seen, count = at(scores, row * scores.shape[1] + start), end - start
    largest = largest_of(seen, count)
    # Whole vectors are quicker than a scalar tail, and what they spoil is zeroed or never read.
    for index in range(count + -count % LANES):
        seen[index] = exp((seen[index] - largest) * scale)
    for index in range(-start, 0):
        seen[index] = 0
    for index in range(count, length - start):
        seen[index] = 0
    total: float = total_of(seen, count)
    return total


@kernel
def _mix(weights: Floats, rows: int, length: int, values: Stored, table: Ints, out: Floats) -> None:
    """Sum the first `length` values by weight. Slots past them may hold NaN, and are not read."""
    size = values.shape[2]
    block_size = size * BLOCK_TOKENS
    out[:] = 0
    for index, block in enumerate(table):
        ahead = (table[min(index + _PREFETCH_BLOCKS, len(table) - 1)] - block) * block_size
        first = index * BLOCK_TOKENS
        _accumulate(
            at(out, 0),
            size,
            at(weights, first),
            weights.shape[1],
            rows,
            at(values, block * block_size),
            size // LANES,
            min(BLOCK_TOKENS, length - first),
            ahead,
        )


@kernel
def attend(
    queries: Stored,
    keys: Stored,
    values: Stored,
    query_starts: Ints,
    positions: Ints,
    horizons: Ints,
    block_tables: Ints,
    window: int,
    out: Floats,
    part: int,
    parts: int,
) -> None:
    """Compute one of `parts` shares of the tiles. A row is one query head of one token."""
    kv_heads, tokens, group, size = queries.shape
    scale = numba.float32(size**-0.5)
    # One more block keeps the rows from being a power of two apart, and so in one cache set.
    scores = np.empty((TILE_ROWS, (block_tables.shape[1] + 1) * BLOCK_TOKENS), np.float32)
    mixed = np.empty((TILE_ROWS, values.shape[3]), np.float32)
    totals = np.empty(TILE_ROWS, np.float32)
    tile = 0
    for sequence in range(len(block_tables)):
        end_row = query_starts[sequence + 1] * group
        for head in range(kv_heads):
            for first_row in range(query_starts[sequence] * group, end_row, TILE_ROWS):
                tile += 1
                if tile % parts != part:
                    continue
                rows = min(TILE_ROWS, end_row - first_row)
                # Tokens count from the first block that any row of the tile sees.
                skipped = _oldest(positions[first_row // group], window) // BLOCK_TOKENS
                origin = skipped * BLOCK_TOKENS
                length = horizons[(first_row + rows - 1) // group] + 1 - origin
                table = block_tables[sequence, skipped : skipped - (-length // BLOCK_TOKENS)]
                _multiply_paged(
                    at(scores, 0),
                    scores.shape[1],
                    at(queries, (head * tokens * group + first_row) * size),
                    size,
                    rows,
                    at(keys[head], 0),
                    len(table),
                    keys.shape[2],
                    at(table, 0),
                )
                for row in range(rows):
                    token = (first_row + row) // group
                    start = _oldest(positions[token], window) - origin
                    end = horizons[token] + 1 - origin
                    totals[row] = _exponentiate(scores, row, start, end, length, scale)
                _mix(scores, rows, length, values[head], table, mixed)
                for row in range(rows):
                    token, member = divmod(first_row + row, group)
                    target = at(out, ((token * kv_heads + head) * group + member) * size)
                    source, total = at(mixed, row * mixed.shape[1]), totals[row]
                    for index in range(size):
                        target[index] = source[index] / total


@parallel_kernel
def attend_in_parallel(
    queries: Stored,
    keys: Stored,
    values: Stored,
    query_starts: Ints,
    positions: Ints,
    horizons: Ints,
    block_tables: Ints,
    window: int,
    out: Floats,
    parts: int,
) -> None:
    for index in numba.prange(parts):
        part = numba.int64(index)
        attend(
            queries, keys, values, query_starts, positions, horizons, block_tables, window,
            out, part, parts,
        )  # fmt: skip
