"""Lays a step out as the flat arrays that kernels read."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.images import Tile
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Step
from phasesplit.kernels.interface import Batch

Ints = NDArray[np.int32]


def slots_of(blocks: Sequence[int]) -> Ints:
    """Return the cache slot of every position that the blocks hold."""
    firsts = np.array(blocks)[:, None] * BLOCK_TOKENS
    return np.array(firsts + np.arange(BLOCK_TOKENS), np.int32).ravel()


def tiles_in(step: Step) -> Iterator[tuple[ScheduledChunk, Tile, int]]:
    """Each tile that a slice reaches into, and the step's first row that is of that tile."""
    first_row = 0
    for chunk in step:
        for tile in chunk.sequence.tiles_between(chunk.start, chunk.end):
            yield chunk, tile, first_row + max(0, tile.span.start - chunk.start)
        first_row += chunk.end - chunk.start


def build_batch(step: Step) -> Batch[Ints]:
    """A token that is still on the device gets a placeholder id."""
    # In lists, since the first call of each NumPy function after a step misses every CPU cache.
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_starts, ends = [0], [chunk.end for chunk in step]
    tables = np.zeros((len(step), blocks_for(max(ends))), np.int32)
    for index, (sequence, start, end, _, follows_step) in enumerate(step):
        blocks = sequence.blocks[: blocks_for(end)]
        tables[index, : len(blocks)] = blocks
        token_ids += [0] if follows_step else sequence.token_ids[start:end]
        for position in range(start, end):
            positions.append(position)
            slots.append(blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS)
        query_starts.append(len(positions))
    last_visible_positions = np.array(positions, np.int32)
    for _, tile, first_row in tiles_in(step):
        if tile.bidirectional:
            last_visible_positions[first_row : first_row + len(tile.span)] = tile.span.stop - 1
    counts = [chunk.end - chunk.start for chunk in step]
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        last_visible_positions=last_visible_positions,
        slots=np.array(slots, np.int32),
        query_starts=np.array(query_starts, np.int32),
        context_lengths=np.array(ends, np.int32),
        block_tables=tables,
        decoding_sequences=next((i for i, count in enumerate(counts) if count > 1), len(step)),
        longest_query=max(counts),
    )
