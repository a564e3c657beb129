"""Takes over a request: fetches and verifies its KV, then lets the engine generate."""

import asyncio
import logging

import grpc

from decode_worker.receiver import NeverAnswered, Receiver
from phasesplit.core.events import EndReason, Job
from phasesplit.core.sampling import SampledToken
from phasesplit.engine.engine import Engine
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.frames import TransferError
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess

MAX_STRIPES = 4
STRIPE_BYTES = 8 << 20
"""One connection cannot keep up with a GPU, so a transfer gets another for each of these."""

_log = logging.getLogger(__name__)


class DecodeService:
    def __init__(self, engine: Engine, access: WorkerAccess) -> None:
        self._access = access
        self._engine = engine
        self._channels: dict[tuple[str, int], grpc.aio.Channel] = {}

    def start(self, job: Job) -> None:
        sequence = self._engine.admit(job)
        if sequence and sequence.awaiting_kv:
            self._engine.start_transfer(sequence, self._take_over(sequence))

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    async def _take_over(self, sequence: Sequence) -> None:
        scheduler, shape = self._engine.scheduler, self._engine.staging.shape
        kv_bytes = (
            (sequence.num_prefill_tokens - sequence.cached_tokens) * shape.layers * shape.row_bytes
        )
        stripes = min(1 + kv_bytes // STRIPE_BYTES, MAX_STRIPES, shape.layers)
        try:
            async with asyncio.TaskGroup() as group:
                for stripe in range(stripes):
                    # Layers are dealt out in turn, so every stripe has work from the start.
                    layers = range(stripe, shape.layers, stripes)
                    first_token = group.create_task(self._fetch(sequence, layers))
        except ExceptionGroup as failures:
            # Whatever went wrong, the job must end, or its request would wait for ever.
            error = failures.exceptions[0]
            scheduler.end(sequence, EndReason.TRANSFER_FAILED, str(error) or type(error).__name__)
            if not isinstance(error, TransferError):
                _log.exception("Fetching KV failed")
        else:
            scheduler.receive_kv(sequence, first_token.result(), kv_bytes)

    async def _fetch(self, sequence: Sequence, layers: range) -> SampledToken:
        channel, metadata = (
            self._channel(sequence.job.kv_source, layers.start),
            self._access.metadata,
        )
        try:
            return await Receiver(self._engine, sequence, layers).fetch(channel, metadata)
        except NeverAnswered:
            raise
        except TransferError:
            # The sender still holds the KV, so a second try costs far less than computing it again.
            return await Receiver(self._engine, sequence, layers).fetch(channel, metadata)

    def _channel(self, address: str, stripe: int) -> grpc.aio.Channel:
        if (address, stripe) not in self._channels:
            self._channels[address, stripe] = open_worker_channel(address, self._access)
        return self._channels[address, stripe]
