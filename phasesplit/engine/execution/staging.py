"""Copies KV between the cache and a frame's bytes, while the device goes on computing."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
import torch

from phasesplit.engine.execution.inputs import Ints
from phasesplit.engine.execution.runtime import Runtime, upload
from phasesplit.kernels.interface import KvCache
from phasesplit.kv_transfer.frames import MAX_FRAME_BYTES

Result = TypeVar("Result")


class KvStaging:
    """A ring of staging buffers, one for each copy thread. Copies use the device's copy stream.

    `read` and `write` block until their copy is done, so call them through `run`.
    """

    def __init__(self, cache: KvCache, runtime: Runtime) -> None:
        self.shape = cache.shape
        self.frame_rows = max(1, runtime.frame_bytes // cache.shape.row_bytes)
        self._cache = cache
        self._runtime = runtime
        threads = runtime.copy_threads
        self._threads = ThreadPoolExecutor(threads, "kv-copy") if threads else None
        self._ring: SimpleQueue[tuple[torch.Tensor, torch.Tensor]] = SimpleQueue()
        for _ in range(max(1, threads)):
            self._ring.put(runtime.staging_pair(max(MAX_FRAME_BYTES, self.shape.row_bytes)))

    async def run(self, copy: Callable[[], Result]) -> Result:
        """Run one frame's copy. Even if this is cancelled, the copy has stopped when it returns."""
        if self._threads is None:
            return copy()
        running = self._threads.submit(copy)
        try:
            return await asyncio.wrap_future(running)
        finally:
            # Block instead of awaiting, which a second cancel could interrupt. A frame is brief.
            if not running.cancel():
                wait([running])

    @contextmanager
    def read(self, layers: range, slots: Ints) -> Iterator[memoryview]:
        """Yield the KV of these layers and slots. The device must have finished storing it."""
        with self._buffers(layers, slots) as (host, device):

            def copy_out() -> None:
                self._cache.gather(layers, upload(slots, device.device), device)
                _copy(device, host)

            self._runtime.copy.submit(copy_out).result()
            yield host.numpy().data

    def write(self, layers: range, slots: Ints, payload: memoryview | bytes) -> None:
        with self._buffers(layers, slots) as (host, device):

            def copy_in() -> None:
                _copy(host, device)
                self._cache.scatter(layers, upload(slots, device.device), device)

            np.copyto(host.numpy(), np.frombuffer(payload, np.uint8))  # Releases the GIL.
            self._runtime.copy.submit(copy_in).result()

    @contextmanager
    def _buffers(self, layers: range, slots: Ints) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        size_bytes = len(layers) * len(slots) * self.shape.row_bytes
        host, device = self._ring.get()
        try:
            yield host[:size_bytes], device[:size_bytes]
        finally:
            self._ring.put((host, device))


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    if source.data_ptr() != target.data_ptr():
        target.copy_(source, non_blocking=source.is_cuda or target.is_cuda)
