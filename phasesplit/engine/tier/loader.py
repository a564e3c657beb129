"""Loads new sequences' blocks from the KV tier, for as long as that is ahead of computing them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from phasesplit.core.host.daemon_threads import start_on_daemon_thread
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.engine.scheduling.tier_manager import TierEntry
from phasesplit.engine.tier.block_copies import BATCH_BYTES, BlockCopier
from phasesplit.engine.tier.store import Bytes, TierStore

LOAD_GRACE_S = 0.2
"""A load is abandoned once it is this far behind where computing the prompt would be."""
_PARALLEL_BATCHES = 4
_RETRY_AFTER_S = 30.0
"""After this long with no load, a tier that was too slow is tried again."""

_log = logging.getLogger(__name__)


@dataclass
class _Load:
    """Times count only while a batch is running. Behind other loads, a prefill would wait too."""

    batches: Iterator[list[TierEntry]]
    parallel_batches: int
    recompute_byte_s: float
    loaded_keys: set[bytes] = field(default_factory=set)
    loaded_bytes: int = 0
    took_s: float = 0.0
    has_missed: bool = False

    def time_left_s(self, batch_bytes: int) -> float:
        recompute_s = (
            self.loaded_bytes + batch_bytes * self.parallel_batches
        ) * self.recompute_byte_s
        return LOAD_GRACE_S + recompute_s - self.took_s


class TierLoader:
    def __init__(self, scheduler: Scheduler, store: TierStore, copier: BlockCopier) -> None:
        assert scheduler.tier
        self._scheduler, self._tier = scheduler, scheduler.tier
        self._store, self._copier = store, copier
        self._new_loads: asyncio.Queue[Sequence] = asyncio.Queue()
        self._load_ended: dict[Sequence, asyncio.Event] = {}
        self._turns = asyncio.Semaphore(_PARALLEL_BATCHES)
        """Loads take turns by the batch, so a short one does not wait for a long one to end."""
        self._abandoned_reads: set[asyncio.Future[Bytes]] = set()

    def load(self, sequence: Sequence) -> None:
        self._load_ended[sequence] = asyncio.Event()
        self._new_loads.put_nowait(sequence)

    async def wait_for(self, sequence: Sequence) -> None:
        """Return once the sequence's load, if it has one, has ended."""
        if ended := self._load_ended.get(sequence):
            await ended.wait()

    async def run(self, on_loaded: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    async with asyncio.timeout(_RETRY_AFTER_S):
                        sequence = await self._new_loads.get()
                except TimeoutError:
                    if not self._abandoned_reads:
                        self._tier.forget_speed()
                else:
                    group.create_task(self._load(sequence)).add_done_callback(lambda _: on_loaded())

    async def _load(self, sequence: Sequence) -> None:
        entries, recompute_s = self._tier.loads[sequence]
        batches = list(self._batches(entries))
        total_bytes = sum(self._tier.entry_bytes[each.group] for each in entries)
        load = _Load(iter(batches), min(len(batches), _PARALLEL_BATCHES), recompute_s / total_bytes)

        async def load_batches() -> None:
            for batch in load.batches:
                async with self._turns:
                    if load.has_missed or sequence.ended or self._tier.is_stalled:
                        return
                    await self._load_batch(load, batch)

        await asyncio.gather(*(load_batches() for _ in range(load.parallel_batches)))
        if load.loaded_bytes >= BATCH_BYTES // 2:  # A smaller load measures mostly latency.
            self._tier.record_speed(load.loaded_bytes, load.took_s)
        _log.debug("Loaded %d of %d bytes in %.3f s", load.loaded_bytes, total_bytes, load.took_s)
        self._scheduler.finish_load(sequence, load.loaded_keys)
        self._load_ended.pop(sequence).set()

    async def _load_batch(self, load: _Load, batch: list[TierEntry]) -> None:
        group, began_s = batch[0].group, time.monotonic()
        # Another load or a prefill may have brought the same prefix meanwhile.
        pool, size_bytes = self._scheduler.kv.pool_of(group), self._tier.entry_bytes[group]
        if not (batch := [each for each in batch if not pool.is_cached(each.key)]):
            return
        reading = start_on_daemon_thread(
            partial(self._store.read, [e.key for e in batch], size_bytes)
        )
        await asyncio.wait([reading], timeout=load.time_left_s(len(batch) * size_bytes))
        if not reading.done():
            self._abandoned_reads.add(reading)
            reading.add_done_callback(self._abandoned_reads.discard)
            self._tier.is_stalled = True
            return self._store.warn("is slower than computing the prompts")
        payloads = reading.result()
        load.has_missed |= len(payloads) < len(batch)
        if batch := batch[: len(payloads)]:
            await self._copier.write(group, [each.block for each in batch], payloads)
            load.loaded_keys.update(each.key for each in batch)
            load.loaded_bytes += payloads.nbytes
            load.took_s += (time.monotonic() - began_s) / load.parallel_batches

    def _batches(self, entries: list[TierEntry]) -> Iterator[list[TierEntry]]:
        for group, run in groupby(entries, lambda each: each.group):
            own, count = list(run), max(1, BATCH_BYTES // self._tier.entry_bytes[group])
            yield from (own[first : first + count] for first in range(0, len(own), count))
