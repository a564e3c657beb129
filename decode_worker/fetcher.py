"""Fetches one rank's heads of a job's KV, from whichever ranks of the sender hold them."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from decode_worker.receiver import KvReceiver, Received, SenderUnreachable
from phasesplit.core.host.topology import allowed_cpus
from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sharding import split_kv_heads
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.kv_transfer.frames import Coverage, KvRegion, TransferError
from phasesplit.kv_transfer.transport import KvRequest, KvTransport

MAX_STRIPES = min(4, max(1, len(allowed_cpus()) // 2))
"""More streams than this would only compete for the cores."""
STRIPE_BYTES = 8 << 20
"""A transfer gets one more parallel stream, or stripe, for each of these.

One connection cannot keep up with a GPU's prefill.
"""

_log = logging.getLogger(__name__)


class KvFetch(NamedTuple):
    """What a sequence lacks, and where it goes. It is the same for every rank."""

    attempt_id: int
    senders: Sequence[str]
    """The address of each of the sender's ranks."""
    rows: Sequence[range]
    """The missing rows of each layer group."""
    blocks: Sequence[int]
    state_slot: int


class KvFetcher:
    def __init__(self, staging: KvStaging, fingerprint: Fingerprint, transport: KvTransport):
        self._staging, self._fingerprint, self._transport = staging, fingerprint, transport

    async def fetch(self, fetch: KvFetch) -> list[Received]:
        """Return once this rank's heads are all in its cache, or raise TransferError."""
        layout = self._staging.layout
        wanted = [
            KvRegion(group, range(len(each.layers)), rows, each.own_heads)
            for group, (each, rows) in enumerate(zip(layout.groups, fetch.rows, strict=True))
        ]
        streams = [
            (fetch.senders[sender], stripe)
            for sender, regions in _by_sender(layout, wanted, len(fetch.senders)).items()
            for stripe in _stripes_of(layout, regions)
        ]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._fetch(fetch, *stream)) for stream in streams]
        except ExceptionGroup as failures:
            if not isinstance(error := failures.exceptions[0], TransferError):
                _log.exception("Fetching KV failed")
            raise TransferError(str(error) or type(error).__name__) from None
        # Each stream has checked its own frames. This checks the streams against the whole.
        coverage = Coverage(wanted, layout.groups)
        for _, regions in streams:
            for region in regions:
                coverage.add(region)
        coverage.check_complete()
        return [task.result() for task in tasks]

    async def _fetch(self, fetch: KvFetch, address: str, regions: list[KvRegion]) -> Received:
        request = KvRequest(fetch.attempt_id, regions)
        slots = {
            group: self._staging.slots_of(fetch.blocks, fetch.state_slot, group)
            for group, *_ in regions
        }

        async def receive() -> Received:
            receiver = KvReceiver(self._staging, self._fingerprint, request, slots)
            return await receiver.receive(self._transport, address)

        try:
            return await receive()
        except SenderUnreachable:
            raise
        except TransferError:
            # The sender still holds the KV, so a second fetch costs far less than a second prefill.
            return await receive()


def _by_sender(
    layout: KvLayout, wanted: list[KvRegion], sender_degree: int
) -> dict[int, list[KvRegion]]:
    """Cut regions by head, for the sender's ranks. Rank 0 always asks the sender's rank 0."""
    by_sender: dict[int, list[KvRegion]] = {}
    for region in wanted:
        heads_by_rank = split_kv_heads(layout.groups[region.group].kv_heads, sender_degree)
        senders = []
        for head in region.heads:
            holders = [rank for rank, held in enumerate(heads_by_rank) if head in held]
            senders.append(holders[layout.shard.rank % len(holders)])
        first = region.heads.start
        for sender, run in groupby(senders):
            heads = range(first, first := first + len(list(run)))
            by_sender.setdefault(sender, []).append(region._replace(heads=heads))
    return by_sender


def _stripes_of(layout: KvLayout, regions: list[KvRegion]) -> Iterator[list[KvRegion]]:
    """Layers go to stripes round-robin, so every stripe has work from the start."""
    size_bytes = sum(each.size_bytes(layout.groups) for each in regions)
    most_layers = max(len(each.layers) for each in regions)
    stripes = min(1 + size_bytes // STRIPE_BYTES, MAX_STRIPES, most_layers)
    for stripe in range(stripes):
        parts = (each._replace(layers=each.layers[stripe::stripes]) for each in regions)
        yield [part for part in parts if part.layers]
