"""Copies whole blocks between the ranks' caches and the tier's payloads.

A payload has every head, so workers of any tensor-parallel degree share the tier. Only rank 0
touches the files, and followers pass it their heads.
"""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence

import numpy as np

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sharding import as_slice, split_kv_heads
from phasesplit.engine.execution.staging import Bytes, KvStaging
from phasesplit.engine.parallel.link import RankLink
from phasesplit.kv_transfer.frames import KvRegion
from phasesplit.kv_transfer.threads import run_in_thread

BATCH_BYTES = 4 << 20
"""The most that is copied at once, unless one entry is larger."""


def payload_shape(layout: KvLayout, group: int) -> tuple[int, int, int, int, int]:
    """In bytes: [layers, rows, 2 (keys, values) or 1 (state), heads, one head's part of those]."""
    layers, head_bytes, heads, _ = layout.groups[group]
    rows, parts = (BLOCK_TOKENS, 2) if group < len(layout.specs) else (layout.state_rows, 1)
    return len(layers), rows, parts, heads, head_bytes // parts


class RankCopier:
    """One rank's part. Its arrays are [layers, blocks, rows, parts, its own heads, bytes]."""

    def __init__(self, staging: KvStaging) -> None:
        self._staging = staging

    async def read_blocks(self, group: int, blocks: list[int]) -> Bytes:
        layers, rows, parts, _, part_bytes = payload_shape(self._staging.layout, group)
        heads = len(self._staging.layout.groups[group].own_heads)
        data = np.empty((layers, len(blocks), rows, parts, heads, part_bytes), np.uint8)
        await run_in_thread(lambda: self._copy(group, blocks, data, store=False), lambda: None)
        return data

    async def write_blocks(self, group: int, blocks: list[int], data: Bytes) -> None:
        def write() -> None:
            self._copy(group, blocks, np.ascontiguousarray(data), store=True)

        await run_in_thread(write, lambda: None)

    def _copy(self, group: int, blocks: list[int], data: Bytes, store: bool) -> None:
        staging = self._staging
        slots, copy = (
            staging.slots_of_blocks(blocks, group),
            staging.write if store else staging.read,
        )
        by_row = data.reshape(len(data), len(slots), -1)
        for region in self._frames(group, len(slots)):
            part = by_row[as_slice(region.layers), as_slice(region.tokens)]
            copy(region, slots, part.reshape(-1).data)

    def _frames(self, group: int, rows: int) -> Iterator[KvRegion]:
        """Cut a copy into contiguous parts that fit the staging buffers."""
        own = self._staging.layout.groups[group]
        whole = KvRegion(group, range(len(own.layers)), range(rows), own.own_heads)
        frame_rows = self._staging.frame_rows(whole)
        frame_layers = max(1, frame_rows // rows)
        for layer in whole.layers[::frame_layers]:
            for row in whole.tokens[::frame_rows]:
                layers = whole.layers[layer : layer + frame_layers]
                yield whole._replace(layers=layers, tokens=whole.tokens[row : row + frame_rows])


class BlockCopier:
    """Rank 0's. Its arrays are [blocks, a payload's bytes]."""

    def __init__(self, staging: KvStaging, links: Sequence[RankLink]) -> None:
        self._layout, self._own, self._links = staging.layout, RankCopier(staging), links

    async def read(self, group: int, blocks: list[int]) -> Bytes:
        others = [link.call("read_blocks", group, blocks) for link in self._links]
        parts = await asyncio.gather(self._own.read_blocks(group, blocks), *others)
        payloads = np.empty((len(blocks), *payload_shape(self._layout, group)), np.uint8)

        def merge() -> None:
            for view, part in zip(self._rank_views(group, payloads), parts, strict=True):
                np.copyto(view, part)

        await asyncio.to_thread(merge)
        return payloads.reshape(len(blocks), -1)

    async def write(self, group: int, blocks: list[int], payloads: Bytes) -> None:
        own, *others = self._rank_views(group, payloads)
        writes: list[Awaitable[object]] = [self._own.write_blocks(group, blocks, own)]
        for link, view in zip(self._links, others, strict=True):
            writes.append(link.call("write_blocks", group, blocks, view))
        await asyncio.gather(*writes)

    def _rank_views(self, group: int, payloads: Bytes) -> list[Bytes]:
        shape = payload_shape(self._layout, group)
        by_layer = payloads.reshape(-1, *shape).swapaxes(0, 1)
        heads_by_rank = split_kv_heads(shape[3], 1 + len(self._links))
        return [by_layer[..., as_slice(heads), :] for heads in heads_by_rank]
