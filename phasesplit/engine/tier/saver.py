"""Saves blocks to the KV tier in the background, and follows what other workers save there."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from phasesplit.core.host.daemon_threads import Result, start_on_daemon_thread
from phasesplit.engine.scheduling.tier_manager import TierManager
from phasesplit.engine.tier.block_copies import BATCH_BYTES, BlockCopier
from phasesplit.engine.tier.store import TierStore

REFRESH_EVERY_S = 0.5
"""How soon a worker sees what the others have written."""
OVERDUE_AFTER_S = 30.0


class TierSaver:
    def __init__(self, tier: TierManager, store: TierStore, copier: BlockCopier) -> None:
        self._tier, self._store, self._copier = tier, store, copier
        self._has_unsaved = asyncio.Event()

    def wake_if_unsaved(self) -> None:
        if self._tier.has_unsaved:
            self._has_unsaved.set()

    async def run(self) -> None:
        tier, store = self._tier, self._store
        while True:
            tier.update(await self._on_disk(store.refresh))
            self._has_unsaved.clear()
            if entries := tier.begin_save(BATCH_BYTES, store.is_fresh):
                payloads = await self._copier.read(entries[0].group, [e.block for e in entries])
                copies = zip(entries, payloads, tier.finish_save(entries), strict=True)
                good = {entry.key: payload for entry, payload, is_good in copies if is_good}
                await self._on_disk(partial(store.append, good))
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_EVERY_S):
                    await self._has_unsaved.wait()

    async def _on_disk(self, call: Callable[[], Result]) -> Result:
        running = start_on_daemon_thread(call)
        if not (await asyncio.wait([running], timeout=OVERDUE_AFTER_S))[0]:
            self._store.warn(f"has not answered for {OVERDUE_AFTER_S:g} s")
        return await running
