"""Reads the frames of one region of KV, and verifies each before writing it to the cache."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from phasesplit.core.fingerprint import differences
from phasesplit.core.sampling import SampledToken
from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.inputs import slots_of
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.frames import Coverage, Kind, TransferError, decode_frame
from phasesplit.kv_transfer.transport import KvRegion
from phasesplit.rpc.worker_messages import decode_sampled
from phasesplit.v1 import worker_pb2

STALL_AFTER_S = 5.0
"""A live sender sends a frame every second, even while it has no KV."""


class SenderUnreachable(TransferError):
    """Not even the header arrived, so fetching again would only double the wait."""


class KvReceiver:
    def __init__(self, engine: Engine, sequence: Sequence, region: KvRegion) -> None:
        self._engine = engine
        self._attempt_id = sequence.job.attempt_id
        self._slots = slots_of(sequence.blocks)
        self._coverage = Coverage(region.layers, region.tokens, engine.staging.shape.row_bytes)

    async def receive(self, frames: AsyncIterator[bytes]) -> SampledToken:
        """Return the reply's first token, once all of the region is in the cache."""
        self._check_header(await _read(frames, SenderUnreachable))
        while True:
            if first := await self._engine.staging.run(partial(self._store, await _read(frames))):
                return first

    def _check_header(self, data: bytes) -> None:
        frame = decode_frame(data, self._attempt_id)
        if frame.kind != Kind.HEADER:
            raise TransferError("the stream has no header")
        theirs = worker_pb2.KvHeader.FromString(bytes(frame.payload)).fingerprint
        if mismatch := differences(self._engine.fingerprint, theirs):
            raise TransferError(f"the sender runs another model: {mismatch}")

    def _store(self, data: bytes) -> SampledToken | None:
        frame = decode_frame(data, self._attempt_id)
        if frame.kind == Kind.FIRST_TOKEN:
            self._coverage.check_complete()
            return decode_sampled(worker_pb2.SampledToken.FromString(bytes(frame.payload)))
        if frame.kind != Kind.WAITING:
            self._coverage.add(frame)
            slots = self._slots[frame.tokens.start : frame.tokens.stop]
            self._engine.staging.write(frame.layers, slots, frame.payload)
        return None


async def _read(frames: AsyncIterator[bytes], on_stall: type[Exception] = TransferError) -> bytes:
    try:
        async with asyncio.timeout(STALL_AFTER_S):
            return await anext(frames)
    except TimeoutError:
        raise on_stall(f"no frame came for {STALL_AFTER_S:g} s") from None
    except StopAsyncIteration:
        raise TransferError("the stream ended before its first token") from None
