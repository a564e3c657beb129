"""Lays a step's chunks out as the flat arrays that kernels read."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from phasesplit.core.images import Tile
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.step_io import ChunkInput
from phasesplit.kernels.interface import Batch

Ints = NDArray[np.int32]


def slots_of(blocks: Sequence[int], page_strides: Sequence[int] = (1,), group: int = 0) -> Ints:
    """Return the cache slot in one layer group of every position that a block table covers."""
    pages = np.array(blocks)[group :: len(page_strides)] * page_strides[group]
    firsts = pages[:, None] * BLOCK_TOKENS
    return np.array(firsts + np.arange(BLOCK_TOKENS), np.int32).ravel()


def image_rows(chunks: Sequence[ChunkInput]) -> Iterator[tuple[Tile, int, torch.Tensor]]:
    """Yield each image tile in the step, its first row there, and the embeddings of its rows."""
    first_row = 0
    for chunk in chunks:
        for tile, embeddings in chunk.images:
            offset = chunk.start - tile.span.start
            rows = embeddings[max(0, offset) : chunk.end - tile.span.start]
            yield tile, first_row + max(0, -offset), rows
        first_row += chunk.end - chunk.start


def build_batch(chunks: Sequence[ChunkInput], page_strides: Sequence[int] = (1,)) -> Batch[Ints]:
    """A token that is still on the device gets a placeholder id."""
    # Lists are faster than NumPy here: a step has just flushed NumPy's code from the CPU's caches.
    token_ids: list[int] = []
    positions: list[int] = []
    blocks_written: list[int] = []
    groups = len(page_strides)
    query_starts, ends = [0], [chunk.end for chunk in chunks]
    tables = np.zeros((len(chunks), blocks_for(max(ends)) * groups), np.int32)
    for index, (start, end, chunk_ids, blocks, *_) in enumerate(chunks):
        tables[index, : len(blocks)] = blocks
        token_ids += chunk_ids or [0]
        for position in range(start, end):
            positions.append(position)
            entry = position // BLOCK_TOKENS * groups
            blocks_written += blocks[entry : entry + groups]
        query_starts.append(len(positions))
    slots = [
        [
            block * stride * BLOCK_TOKENS + position % BLOCK_TOKENS
            for block, position in zip(blocks_written[group::groups], positions, strict=True)
        ]
        for group, stride in enumerate(page_strides)
    ]
    pages = tables.reshape(len(chunks), -1, groups).transpose(2, 0, 1)
    if groups > 1:
        pages = np.multiply(pages, np.array(page_strides, np.int32)[:, None, None], order="C")
    last_visible_positions = np.array(positions, np.int32)
    for tile, first_row, _ in image_rows(chunks):
        if tile.bidirectional:
            last_visible_positions[first_row : first_row + len(tile.span)] = tile.span.stop - 1
    counts = [chunk.end - chunk.start for chunk in chunks]
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        last_visible_positions=last_visible_positions,
        slots=np.array(slots, np.int32),
        query_starts=np.array(query_starts, np.int32),
        context_lengths=np.array(ends, np.int32),
        block_tables=pages,
        state_slots=np.array([chunk.state_slots for chunk in chunks], np.int32),
        decoding_sequences=next((i for i, count in enumerate(counts) if count > 1), len(chunks)),
        longest_query=max(counts),
    )
