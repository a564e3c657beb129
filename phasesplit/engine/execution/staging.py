"""Copies KV between the cache and a frame's bytes, while the device goes on computing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import torch
from numpy.typing import NDArray

from phasesplit.engine.execution.inputs import Ints, slots_of
from phasesplit.engine.execution.runtime import Runtime, upload
from phasesplit.kernels.kv_cache import KvCache
from phasesplit.kv_transfer.frames import MAX_FRAME_BYTES, KvRegion

Bytes = NDArray[np.uint8]


class KvStaging:
    """`read` and `write` block until their copy is done, so they run on a transfer's thread.

    A CPU copies straight between the cache and the frame. A GPU goes through one of a few pairs of
    staging buffers, on its copy stream.
    """

    def __init__(self, cache: KvCache, runtime: Runtime) -> None:
        self.layout = cache.layout
        self._cache = cache
        self._runtime = runtime
        self._pairs: SimpleQueue[tuple[torch.Tensor, torch.Tensor]] = SimpleQueue()
        for _ in range(runtime.staging_buffers):
            host = runtime.host_buffer(MAX_FRAME_BYTES)
            self._pairs.put((host, torch.empty_like(host, device=runtime.device)))

    def new_buffer(self, size_bytes: int) -> memoryview:
        """Allocate memory for frames, which the device can copy to and from in one step."""
        return self._runtime.host_buffer(size_bytes).numpy().data

    def frame_rows(self, region: KvRegion) -> int:
        """The rows of this region's heads that fill a frame."""
        row_bytes = len(region.heads) * self.layout.groups[region.group].head_bytes
        return max(1, self._runtime.frame_bytes // row_bytes)

    def slots_of(self, blocks: Sequence[int], state_slot: int, group: int) -> Ints:
        """Return the cache slot of each of a sequence's rows in a layer group."""
        if group < len(self._cache.page_strides):
            # The slice is a copy, which the event loop cannot resize while NumPy reads it.
            return slots_of(blocks[:], self._cache.page_strides, group)
        return self.slots_of_blocks([state_slot], group)

    def slots_of_blocks(self, blocks: Sequence[int], group: int) -> Ints:
        """The same for some blocks of one group or, in the recurrent group, some state slots."""
        if group < len(self._cache.page_strides):
            return slots_of(blocks, [self._cache.page_strides[group]])
        rows = self.layout.state_rows
        return np.array(np.array(blocks)[:, None] * rows + np.arange(rows), np.int32).ravel()

    def read(self, region: KvRegion, slots: Ints, payload: memoryview) -> None:
        """Fill a frame's payload. The device must have finished storing the region."""
        layers, slots, heads, out = self._select(region, slots, payload)
        if not self._runtime.staging_buffers:
            return self._cache.copy_on_host(layers, slots, out, False, heads)
        with self._buffers(out) as (host, device):

            def copy_out() -> None:
                self._cache.copy(layers, upload(slots, device.device), device, False, heads)
                host.copy_(device, non_blocking=device.is_cuda)

            self._runtime.copy.submit(copy_out).result()
            _copy_unless_same(host.numpy(), out)

    def write(self, region: KvRegion, slots: Ints, payload: memoryview | bytes) -> None:
        layers, slots, heads, rows = self._select(region, slots, payload)
        if not self._runtime.staging_buffers:
            return self._cache.copy_on_host(layers, slots, rows, True, heads)
        with self._buffers(rows) as (host, device):

            def copy_in() -> None:
                device.copy_(host, non_blocking=device.is_cuda)
                self._cache.copy(layers, upload(slots, device.device), device, True, heads)

            _copy_unless_same(rows, host.numpy())
            self._runtime.copy.submit(copy_in).result()

    def _select(
        self, region: KvRegion, slots: Ints, payload: memoryview | bytes
    ) -> tuple[tuple[int, ...], Ints, slice, Bytes]:
        group, layers, tokens, heads = region
        own_layers = self.layout.groups[group].layers[layers.start : layers.stop : layers.step]
        first_head = self.layout.groups[group].own_heads.start
        own_heads = slice(heads.start - first_head, heads.stop - first_head)
        own_slots = slots[tokens.start : tokens.stop]
        return own_layers, own_slots, own_heads, np.frombuffer(payload, np.uint8)

    @contextmanager
    def _buffers(self, payload: Bytes) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Lend a buffer on the host and one on the device. A pinned payload serves as the first."""
        host, device = pair = self._pairs.get()
        try:
            if payload.flags.writeable and (own := torch.from_numpy(payload)).is_pinned():
                host = own
            yield host[: len(payload)], device[: len(payload)]
        finally:
            self._pairs.put(pair)


def _copy_unless_same(source: Bytes, target: Bytes) -> None:
    if not np.may_share_memory(source, target):
        np.copyto(target, source)  # Releases the GIL.
