"""Fetches one stripe of a transfer, and checks every frame before its KV is used."""

import asyncio
from functools import partial

import grpc

from phasesplit.core.fingerprint import differences
from phasesplit.core.sampling import SampledToken
from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.inputs import slots_of
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.frames import (
    KV_METHOD,
    KV_SERVICE,
    Coverage,
    Kind,
    TransferError,
    decode_frame,
)
from phasesplit.rpc.credentials import Metadata
from phasesplit.rpc.worker_messages import decode_sampled
from phasesplit.v1 import worker_pb2

STALL_AFTER_S = 5.0
"""A live sender sends a frame every second, even while it has no KV."""


class NeverAnswered(TransferError):
    pass


class Receiver:
    def __init__(self, engine: Engine, sequence: Sequence, layers: range) -> None:
        self._engine = engine
        self._slots = slots_of(sequence.blocks)
        self._request = worker_pb2.FetchKvRequest(
            attempt_id=sequence.job.attempt_id,
            start_token=sequence.cached_tokens,
            end_token=sequence.num_prefill_tokens,
            first_layer=layers.start,
            layer_step=layers.step,
        )
        tokens = range(sequence.cached_tokens, sequence.num_prefill_tokens)
        self._coverage = Coverage(layers, tokens, engine.staging.shape.row_bytes)

    async def fetch(self, channel: grpc.aio.Channel, metadata: Metadata) -> SampledToken:
        """Return the first token, once all the stripe's KV is in the cache."""
        method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        method = channel.unary_stream(f"/{KV_SERVICE}/{KV_METHOD}")
        call = method(self._request.SerializeToString(), metadata=metadata, wait_for_ready=True)
        try:
            self._check_header(await _read(call, NeverAnswered))
            while True:
                if first := await self._engine.staging.run(partial(self._take, await _read(call))):
                    return first
        finally:
            call.cancel()

    def _check_header(self, data: bytes) -> None:
        frame = decode_frame(data, self._request.attempt_id)
        if frame.kind != Kind.HEADER:
            raise TransferError("the stream has no header")
        theirs = worker_pb2.KvHeader.FromString(bytes(frame.payload)).fingerprint
        if mismatch := differences(self._engine.fingerprint, theirs):
            raise TransferError(f"the sender runs another model: {mismatch}")

    def _take(self, data: bytes) -> SampledToken | None:
        frame = decode_frame(data, self._request.attempt_id)
        if frame.kind == Kind.FIRST_TOKEN:
            self._coverage.check_complete()
            return decode_sampled(worker_pb2.SampledToken.FromString(bytes(frame.payload)))
        if frame.kind != Kind.WAITING:
            self._coverage.add(frame)
            slots = self._slots[frame.tokens.start : frame.tokens.stop]
            self._engine.staging.write(frame.layers, slots, frame.payload)
        return None


async def _read(
    call: "grpc.aio.UnaryStreamCall[bytes, bytes]", on_stall: type[TransferError] = TransferError
) -> bytes:
    try:
        async with asyncio.timeout(STALL_AFTER_S):
            data = await call.read()
    except TimeoutError:
        raise on_stall(f"no frame came for {STALL_AFTER_S:g} s") from None
    except grpc.aio.AioRpcError as error:
        raise TransferError(error.details()) from None
    if not isinstance(data, bytes):
        raise TransferError("the stream ended before its first token")
    return data
