"""Fetches a job's KV from its prefill worker, and then lets the engine decode it."""

import asyncio
import logging
from contextlib import aclosing

from decode_worker.receiver import KvReceiver, SenderUnreachable
from phasesplit.core.events import EndReason
from phasesplit.core.sampling import SampledToken
from phasesplit.engine.engine import Engine
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.frames import TransferError
from phasesplit.kv_transfer.transport import KvRegion, KvTransport

MAX_STRIPES = 4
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
        scheduler, shape = self._engine.scheduler, self._engine.staging.shape
        tokens = range(sequence.cached_tokens, sequence.num_prefill_tokens)
        kv_bytes = len(tokens) * shape.layers * shape.row_bytes
        stripes = min(1 + kv_bytes // STRIPE_BYTES, MAX_STRIPES, shape.layers)
        try:
            async with asyncio.TaskGroup() as group:
                for stripe in range(stripes):
                    # Layers go to stripes round-robin, so every stripe has work from the start.
                    layers = range(stripe, shape.layers, stripes)
                    region = KvRegion(layers, tokens, range(shape.kv_heads))
                    first_token = group.create_task(self._fetch(sequence, region))
        except ExceptionGroup as failures:
            # Whatever went wrong, the job must end, or its request would wait for ever.
            error = failures.exceptions[0]
            scheduler.end(sequence, EndReason.TRANSFER_FAILED, str(error) or type(error).__name__)
            if not isinstance(error, TransferError):
                _log.exception("Fetching KV failed")
        else:
            scheduler.receive_kv(sequence, first_token.result(), kv_bytes)

    async def _fetch(self, sequence: Sequence, region: KvRegion, retries: int = 1) -> SampledToken:
        frames = self._transport.fetch(sequence.job.kv_source, sequence.job.attempt_id, region)
        try:
            async with aclosing(frames):
                return await KvReceiver(self._engine, sequence, region).receive(frames)
        except TransferError as error:
            if not retries or isinstance(error, SenderUnreachable):
                raise
        # The sender still holds the KV, so a second fetch costs far less than a second prefill.
        return await self._fetch(sequence, region, retries - 1)
