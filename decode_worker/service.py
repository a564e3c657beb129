"""Fetches a job's KV from its prefill worker, and then lets the engine decode it."""

import asyncio
import logging

from decode_worker.receiver import KvReceiver, Received, SenderUnreachable
from phasesplit.core.events import EndReason, KvLink
from phasesplit.core.kv_layout import KvLayout
from phasesplit.core.topology import allowed_cpus
from phasesplit.engine.engine import Engine
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.frames import KvRegion, TransferError
from phasesplit.kv_transfer.transport import KvRequest, KvTransport

MAX_STRIPES = min(4, max(1, len(allowed_cpus()) // 2))
"""More streams than this would only compete for the cores."""
STRIPE_BYTES = 8 << 20
"""A transfer gets one more parallel stream, or stripe, for each of these.

One connection cannot keep up with a GPU's prefill.
"""

_log = logging.getLogger(__name__)


class DecodeService:
    def __init__(self, engine: Engine, transport: KvTransport) -> None:
        self._engine = engine
        self._transport = transport

    async def fetch_kv(self, sequence: Sequence) -> None:
        """Fetch the KV that this worker's own prefix cache lacks."""
        scheduler, layout = self._engine.scheduler, self._engine.staging.layout
        regions = _missing_regions(layout, sequence)
        kv_bytes = sum(each.size_bytes(layout.groups) for each in regions)
        most_layers = max(len(each.layers) for each in regions)
        stripes = min(1 + kv_bytes // STRIPE_BYTES, MAX_STRIPES, most_layers)
        try:
            async with asyncio.TaskGroup() as group:
                fetches = [
                    group.create_task(self._fetch(sequence, _stripe_of(regions, stripe, stripes)))
                    for stripe in range(stripes)
                ]
        except ExceptionGroup as failures:
            # Whatever went wrong, the job must end, or its request would wait for ever.
            error = failures.exceptions[0]
            scheduler.end(sequence, EndReason.TRANSFER_FAILED, str(error) or type(error).__name__)
            if not isinstance(error, TransferError):
                _log.exception("Fetching KV failed")
        else:
            slowest = max((each.result() for each in fetches), key=lambda each: each.took_s)
            link = KvLink(sequence.job.kv_source, slowest.transport, slowest.took_s)
            scheduler.receive_kv(sequence, slowest.first_token, kv_bytes, link)

    async def _fetch(self, sequence: Sequence, regions: list[KvRegion]) -> Received:
        request = KvRequest(sequence.job.attempt_id, regions)
        try:
            return await KvReceiver(self._engine, sequence, request).receive(self._transport)
        except SenderUnreachable:
            raise
        except TransferError:
            # The sender still holds the KV, so a second fetch costs far less than a second prefill.
            return await KvReceiver(self._engine, sequence, request).receive(self._transport)


def _missing_regions(layout: KvLayout, sequence: Sequence) -> list[KvRegion]:
    regions = []
    for group, (layers, _, kv_heads, _) in enumerate(layout.groups):
        rows = layout.rows_to_resume(group, sequence.num_prefill_tokens)
        if group < len(sequence.fetch_starts):  # A recurrent state is always fetched whole.
            rows = range(sequence.fetch_starts[group], rows.stop)
        regions.append(KvRegion(group, range(len(layers)), rows, range(kv_heads)))
    return regions


def _stripe_of(regions: list[KvRegion], stripe: int, stripes: int) -> list[KvRegion]:
    """Layers go to stripes round-robin, so every stripe has work from the start."""
    parts = (each._replace(layers=each.layers[stripe::stripes]) for each in regions)
    return [part for part in parts if part.layers]
