"""Moves KV between the cache and the bytes of a frame."""

import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import torch

from phasesplit.engine.batch import Ints
from phasesplit.kernels.interface import KvCache
from phasesplit.rpc.kv_frames import FRAME_BYTES

# A frame is wrapped in a tensor only to be read.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class Staging:
    def __init__(self, cache: KvCache) -> None:
        self.shape = cache.shape
        self._cache = cache
        self._buffer = torch.empty(max(FRAME_BYTES, cache.shape.row_bytes), dtype=torch.uint8)

    @asynccontextmanager
    async def read(self, layers: range, slots: Ints) -> AsyncIterator[memoryview]:
        rows = self._buffer[: len(layers) * len(slots) * self.shape.row_bytes]
        self._cache.gather(layers, torch.from_numpy(slots), rows)
        yield rows.numpy().data

    async def write(self, layers: range, slots: Ints, payload: memoryview | bytes) -> None:
        rows = torch.frombuffer(payload, dtype=torch.uint8)
        self._cache.scatter(layers, torch.from_numpy(slots), rows)
