"""The interface through which one worker fetches KV from another.

A transport only moves frames. The receiver verifies them, so every transport gets the same checks.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple, Protocol

from phasesplit.kv_transfer.frames import TransferError


class KvRegion(NamedTuple):
    """A part of one sequence's KV. Block ids never cross between workers."""

    layers: range
    tokens: range
    heads: range
    """The KV heads. Both workers hold all heads, so a region must cover them all."""


class KvNotHeld(TransferError):
    """The sender does not hold the attempt's KV, or no longer does."""


class RegionOutOfRange(TransferError):
    """The sender holds the attempt's KV, but not the region that was asked for."""


WriteFrame = Callable[[bytes], Awaitable[None]]
"""Sends one encoded frame. It waits while the receiver is not reading."""

KvSource = Callable[[int, KvRegion, WriteFrame], Awaitable[None]]
"""Writes the frames of one region of an attempt's KV."""


class KvTransport(Protocol):
    def serve(self, source: KvSource) -> None:
        """Answer other workers' fetches from `source`."""

    def fetch(self, address: str, attempt_id: int, region: KvRegion) -> AsyncGenerator[bytes]:
        """Yield a region's encoded frames from the worker at `address`, or raise TransferError."""

    async def close(self) -> None: ...
