"""Takes over a request: fetches and verifies its KV, then lets the engine generate."""

import asyncio
import logging

import grpc

from phasesplit.core.events import EndReason, Job
from phasesplit.core.fingerprint import differences
from phasesplit.core.sampling import Sampled
from phasesplit.engine.batch import slots_of
from phasesplit.engine.engine import Engine
from phasesplit.engine.sequence import Sequence
from phasesplit.rpc.channels import open_channel
from phasesplit.rpc.kv_frames import (
    KV_METHOD,
    KV_SERVICE,
    Coverage,
    Frame,
    Kind,
    TransferError,
    decode_frame,
)
from phasesplit.rpc.link_messages import decode_sampled
from phasesplit.v1 import worker_pb2

STALL_AFTER_S = 10.0
"""A live sender sends a frame every second, even while it has no KV."""

_log = logging.getLogger(__name__)


class DecodeService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._channels: dict[str, grpc.aio.Channel] = {}

    def start(self, job: Job) -> None:
        sequence = self._engine.admit(job)
        if sequence and sequence.awaiting_kv:
            self._engine.start_transfer(sequence, self._take_over(sequence))

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    async def _take_over(self, sequence: Sequence) -> None:
        scheduler, shape = self._engine.scheduler, self._engine.staging.shape
        try:
            first = await self._fetch(sequence)
        except Exception as error:
            # Whatever went wrong, the job must end, or its request would wait for ever.
            detail = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error)
            scheduler.end(sequence, EndReason.TRANSFER_FAILED, detail or type(error).__name__)
            if not isinstance(error, TransferError | grpc.RpcError):
                _log.exception("Fetching KV failed")
        else:
            kv_bytes = sequence.known_tokens * shape.layers * shape.row_bytes
            scheduler.receive_kv(sequence, first, kv_bytes)

    async def _fetch(self, sequence: Sequence) -> Sampled:
        job, staging = sequence.job, self._engine.staging
        tokens, slots = range(sequence.known_tokens), slots_of(sequence.blocks)
        coverage = Coverage(range(staging.shape.layers), tokens, staging.shape.row_bytes)
        request = worker_pb2.FetchKvRequest(attempt_id=job.attempt_id, end_token=tokens.stop)
        call = self._call(job.kv_source, request)
        try:
            self._check_header(await _next_frame(call, job.attempt_id))
            while (frame := await _next_frame(call, job.attempt_id)).kind != Kind.FIRST_TOKEN:
                if frame.kind != Kind.WAITING:
                    coverage.add(frame)
                    targets = slots[frame.tokens.start : frame.tokens.stop]
                    await staging.write(frame.layers, targets, frame.payload)
        finally:
            call.cancel()
        coverage.check_complete()
        return decode_sampled(worker_pb2.Sampled.FromString(bytes(frame.payload)))

    def _call(
        self, address: str, request: worker_pb2.FetchKvRequest
    ) -> "grpc.aio.UnaryStreamCall[bytes, bytes]":
        if address not in self._channels:
            self._channels[address] = open_channel(address)
        method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        method = self._channels[address].unary_stream(f"/{KV_SERVICE}/{KV_METHOD}")
        return method(request.SerializeToString(), wait_for_ready=True)

    def _check_header(self, frame: Frame) -> None:
        if frame.kind != Kind.HEADER:
            raise TransferError("the stream has no header")
        theirs = worker_pb2.KvHeader.FromString(bytes(frame.payload)).fingerprint
        if mismatch := differences(self._engine.fingerprint, theirs):
            raise TransferError(f"the sender runs another model: {mismatch}")


async def _next_frame(call: "grpc.aio.UnaryStreamCall[bytes, bytes]", attempt_id: int) -> Frame:
    try:
        async with asyncio.timeout(STALL_AFTER_S):
            data = await call.read()
    except TimeoutError:
        raise TransferError(f"no frame came for {STALL_AFTER_S:g} s") from None
    if not isinstance(data, bytes):
        raise TransferError("the stream ended before its first token")
    return decode_frame(data, attempt_id)
