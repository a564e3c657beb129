"""Reads the frames of one KV stream, and verifies each before writing it to the cache."""

import asyncio
import time
from typing import NamedTuple

from phasesplit.core.kv.fingerprint import Fingerprint, differences
from phasesplit.core.sampling import SampledToken
from phasesplit.engine.execution.inputs import Ints
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.kv_transfer.frames import Coverage, Frame, Kind, TransferError, decode_frame
from phasesplit.kv_transfer.threads import run_in_thread
from phasesplit.kv_transfer.transport import FrameReader, KvRequest, KvTransport
from phasesplit.rpc.worker_messages import decode_sampled
from phasesplit.v1.worker_pb2 import KvHeader, KvTrailer

STALL_AFTER_S = 5.0
"""A live sender sends a frame every second, even while it has no KV."""
_STALL_CHECKS = 20


class SenderUnreachable(TransferError):
    """Not even the header arrived, so fetching again would only double the wait."""


class Received(NamedTuple):
    first_token: SampledToken | None
    """Only the sender's rank 0 has it."""
    size_bytes: int
    transport: str
    took_s: float
    """The stream's time, less the time that the sender waited for the prefill."""


class KvReceiver:
    def __init__(
        self,
        staging: KvStaging,
        fingerprint: Fingerprint,
        request: KvRequest,
        slots: dict[int, Ints],
    ) -> None:
        """`slots` has each layer group's cache slots, by row."""
        self._staging, self._fingerprint = staging, fingerprint
        self._request, self._slots = request, slots
        self._coverage = Coverage(request.regions, staging.layout.groups)
        self._last_frame_s = time.monotonic()
        self._has_header = False

    async def receive(self, transport: KvTransport, address: str) -> Received:
        """Return once all the requested regions are in the cache."""
        try:
            async with asyncio.timeout(None) as timeout:
                watching = asyncio.create_task(self._expire_on_stall(timeout))
                try:
                    async with transport.fetch(address, self._request) as reader:
                        return await run_in_thread(lambda: self._read_all(reader), reader.abort)
                finally:
                    watching.cancel()
        except TimeoutError:
            stall = TransferError if self._has_header else SenderUnreachable
            raise stall(f"no frame came for {STALL_AFTER_S:g} s") from None

    async def _expire_on_stall(self, timeout: asyncio.Timeout) -> None:
        # Count checks instead of reading the clock. When this worker's own event loop is behind,
        # its request may not even have left yet, and that is no fault of the sender.
        silent_checks, seen_s = 0, self._last_frame_s
        while silent_checks < _STALL_CHECKS:
            await asyncio.sleep(STALL_AFTER_S / _STALL_CHECKS)
            silent_checks = silent_checks + 1 if seen_s == self._last_frame_s else 0
            seen_s = self._last_frame_s
        timeout.reschedule(0)

    def _read_all(self, reader: FrameReader) -> Received:
        self._check_header(self._next_frame(reader))
        began_s, storing_s = self._last_frame_s, 0.0
        while (frame := self._next_frame(reader)).kind != Kind.TRAILER:
            if frame.kind != Kind.WAITING:
                self._coverage.add_frame(frame)
                self._staging.write(frame.region, self._slots[frame.region.group], frame.payload)
                storing_s += time.monotonic() - self._last_frame_s
        self._coverage.check_complete()
        trailer = KvTrailer.FromString(bytes(frame.payload))
        took_s = max(self._last_frame_s - began_s - trailer.waited_s, storing_s)
        first = decode_sampled(trailer.first_token) if trailer.HasField("first_token") else None
        groups = self._staging.layout.groups
        size_bytes = sum(region.size_bytes(groups) for region in self._request.regions)
        return Received(first, size_bytes, reader.transport, took_s)

    def _next_frame(self, reader: FrameReader) -> Frame:
        data = reader.read()
        self._last_frame_s = time.monotonic()
        return decode_frame(data, self._request.attempt_id)

    def _check_header(self, frame: Frame) -> None:
        self._has_header = True
        if frame.kind != Kind.HEADER:
            raise TransferError("the stream has no header")
        theirs = KvHeader.FromString(bytes(frame.payload)).fingerprint
        if mismatch := differences(self._fingerprint, theirs):
            raise TransferError(f"the sender runs another model: {mismatch}")
