"""Moves KV between the cache and the bytes of a frame."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import numpy as np
import torch

from phasesplit.engine.batch import slots_of
from phasesplit.kernels.interface import KvCache
from phasesplit.rpc.kv_frames import FRAME_BYTES


class Staging:
    def __init__(self, cache: KvCache) -> None:
        self.shape = cache.shape
        self._cache = cache
        self._buffer = torch.empty(max(FRAME_BYTES, cache.shape.row_bytes), dtype=torch.uint8)

    @asynccontextmanager
    async def read(
        self, blocks: Sequence[int], layers: range, tokens: range
    ) -> AsyncIterator[memoryview]:
        rows = self._buffer[: len(layers) * len(tokens) * self.shape.row_bytes]
        self._cache.gather(layers, torch.from_numpy(slots_of(blocks, tokens)), rows)
        yield rows.numpy().data

    async def write(
        self, blocks: Sequence[int], layers: range, tokens: range, payload: memoryview | bytes
    ) -> None:
        rows = self._buffer[: len(payload)]
        np.copyto(rows.numpy(), np.frombuffer(payload, np.uint8))
        self._cache.scatter(layers, torch.from_numpy(slots_of(blocks, tokens)), rows)
