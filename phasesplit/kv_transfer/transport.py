"""The interface through which one worker fetches KV from another.

A transport only moves frames. The receiver verifies them, so every transport gets the same checks.
Each stream has a thread at either end, on which its reader or writer blocks without the GIL.
"""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from phasesplit.kv_transfer.frames import KvRegion, TransferError
from phasesplit.v1.worker_pb2 import FetchKvRequest, Range


class KvNotHeld(TransferError):
    """The sender does not hold the attempt's KV, or no longer does."""


class RegionOutOfRange(TransferError):
    """The sender holds the attempt's KV, but not the region that was asked for."""


class KvRequest(NamedTuple):
    attempt_id: int
    regions: Sequence[KvRegion]

    def encode(self) -> bytes:
        message = FetchKvRequest(attempt_id=self.attempt_id)
        for group, *ranges in self.regions:
            layers, tokens, heads = (Range(start=r.start, stop=r.stop, step=r.step) for r in ranges)
            message.regions.add(group=group, layers=layers, tokens=tokens, heads=heads)
        return message.SerializeToString()

    @classmethod
    def decode(cls, data: bytes) -> "KvRequest":
        def as_range(each: Range) -> range:
            return range(each.start, each.stop, each.step or 1)

        message = FetchKvRequest.FromString(data)
        regions = [
            KvRegion(r.group, *map(as_range, (r.layers, r.tokens, r.heads)))
            for r in message.regions
        ]
        return cls(message.attempt_id, regions)


class FrameWriter(Protocol):
    """The sending end of a stream. It waits while the receiver is not reading."""

    def reserve(self, size_bytes: int) -> memoryview:
        """Return the memory for the next frame, so that it is built where it is sent from."""

    def send(self) -> None:
        """Send that frame, or raise TransferError."""

    def abort(self) -> None:
        """From another thread: make this and later calls fail at once."""


class FrameReader(Protocol):
    """The receiving end of a stream."""

    transport: str
    """How the frames travel, for `status`."""

    def read(self) -> memoryview | bytes:
        """Return the next frame, which is valid until the next call, or raise TransferError."""

    def abort(self) -> None:
        """From another thread: make this and later calls fail at once."""


KvSource = Callable[[KvRequest, FrameWriter], Coroutine[Any, Any, None]]
"""Writes the frames that a request asks for."""


class KvTransport(Protocol):
    def serve(self, source: KvSource) -> None:
        """Answer other workers' fetches from `source`."""

    def fetch(self, address: str, request: KvRequest) -> AbstractAsyncContextManager[FrameReader]:
        """Open a stream from the worker at `address`. Leave normally only after its last frame."""

    async def close(self) -> None: ...
