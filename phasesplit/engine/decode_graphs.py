"""Decode steps padded to a few batch sizes over fixed buffers, so that each replays as a graph."""

import bisect
from functools import partial
from typing import Any

import numpy as np
import torch

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.engine.batch import Ints
from phasesplit.engine.runtime import Runtime, upload
from phasesplit.kernels.interface import Batch, KvCache
from phasesplit.model.decoder import Decoder

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)


class DecodeGraphs:
    """A padding row is a sequence of one token in `spare_block`, which the pool never hands out."""

    def __init__(
        self, decoder: Decoder[Any, Any, Any], cache: KvCache, runtime: Runtime, spare_block: int
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._device = device = runtime.device
        most = BUCKETS[-1]
        # One column a row: token id, position, slot and context length.
        self._padding = np.array([[0], [0], [spare_block * BLOCK_TOKENS], [1]], np.int32)
        self._spare_block = spare_block
        self._columns = upload(self._padding.repeat(most, 1), device)
        table_shape = (most, blocks_for(decoder.max_positions))
        self._tables = torch.full(table_shape, spare_block, dtype=torch.int32, device=device)
        self._rows = torch.arange(most + 1, dtype=torch.int32, device=device)
        self._logits = torch.empty(most, decoder.config.vocab_size, device=device)
        # The largest first, so that the others fit in the memory that it takes.
        self._replays = {
            size: runtime.capture(partial(self._forward, size)) for size in reversed(BUCKETS)
        }

    def can_run(self, batch: Batch[Ints]) -> bool:
        rows = len(batch.token_ids)
        return rows == batch.decoding_sequences == len(batch.logit_rows) and rows <= BUCKETS[-1]

    def load(self, batch: Batch[Ints]) -> torch.Tensor:
        """Put a batch in the buffers, and return its token ids there."""
        rows, width = batch.block_tables.shape
        size = _bucket(rows)
        columns = self._padding.repeat(size, 1)
        columns[:, :rows] = batch.token_ids, batch.positions, batch.slots, batch.context_lengths
        tables = np.full((size, width), self._spare_block, np.int32)
        tables[:rows] = batch.block_tables
        self._columns[:, :size] = upload(columns, self._device)
        # What is left further right from earlier steps is past every context, and never read.
        self._tables[:size, :width] = upload(tables, self._device)
        return self._columns[0, :rows]

    def replay(self, rows: int) -> torch.Tensor:
        self._replays[_bucket(rows)]()
        return self._logits[:rows]

    def _forward(self, size: int) -> None:
        token_ids, positions, slots, context_lengths = self._columns[:, :size]
        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            horizons=positions,
            slots=slots,
            query_starts=self._rows[: size + 1],
            context_lengths=context_lengths,
            block_tables=self._tables[:size],
            logit_rows=self._rows[:size],
            decoding_sequences=size,
            longest_query=1,
        ).map(self._decoder.kernels.adopt)
        self._logits[:size] = self._decoder.forward(batch, self._cache, lambda layer: None)


def _bucket(rows: int) -> int:
    return BUCKETS[bisect.bisect_left(BUCKETS, rows)]
