"""Lays a step out as the flat arrays that kernels read."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.images import Tile
from phasesplit.engine.sequence import Slice, Step
from phasesplit.kernels.interface import Batch

Ints = NDArray[np.int32]


def slots_of(blocks: Sequence[int]) -> Ints:
    """Return the cache slot of every position that the blocks hold."""
    firsts = np.array(blocks)[:, None] * BLOCK_TOKENS
    return np.array(firsts + np.arange(BLOCK_TOKENS), np.int32).ravel()


def tiles_in(step: Step) -> Iterator[tuple[Slice, Tile, int]]:
    """Each tile that a slice reaches into, and the step's first row that is of that tile."""
    first_row = 0
    for piece in step:
        for tile in piece.sequence.tiles_between(piece.start, piece.end):
            yield piece, tile, first_row + max(0, tile.span.start - piece.start)
        first_row += piece.end - piece.start


def lay_out(step: Step) -> Batch[Ints]:
    """A token that is still on the device gets a placeholder id."""
    token_ids: list[int] = []
    tables = np.zeros((len(step), blocks_for(max(piece.end for piece in step))), np.int32)
    for table, piece in zip(tables, step, strict=True):
        sequence, blocks = piece.sequence, blocks_for(piece.end)
        token_ids += [0] if piece.follows_step else sequence.token_ids[piece.start : piece.end]
        table[:blocks] = sequence.blocks[:blocks]
    ends = np.array([piece.end for piece in step], np.int32)
    counts = ends - np.array([piece.start for piece in step], np.int32)
    query_starts = np.zeros(len(step) + 1, np.int32)
    np.cumsum(counts, out=query_starts[1:])
    owners = np.repeat(np.arange(len(step)), counts)
    positions = np.arange(len(token_ids), dtype=np.int32) + (ends - query_starts[1:])[owners]
    horizons = positions.copy()
    for _, tile, first_row in tiles_in(step):
        if tile.two_way:
            horizons[first_row : first_row + len(tile.span)] = tile.span.stop - 1
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=positions,
        horizons=horizons,
        slots=tables[owners, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS,
        query_starts=query_starts,
        context_lengths=ends,
        block_tables=tables,
        logit_rows=query_starts[1:][[piece.samples for piece in step]] - 1,
        decoding_sequences=int(np.cumprod(counts == 1).sum()),
        longest_query=int(counts.max()),
    )
