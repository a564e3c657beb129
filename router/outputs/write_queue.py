"""Coalesces a stream's tokens into fewer writes when the process is behind.

A write costs several times more than receiving and detokenizing a token. So streams take turns,
and only a few write in each iteration of the event loop, between which new tokens are received. A
process that keeps up empties the queue before the next step, and writes each token by itself. In
one that does not, a stream's tokens collect while it waits, and go out in one write.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable

_WRITES_PER_ITERATION = 8
_MAX_WRITES_IN_FLIGHT = 32
_BLOCKED_AFTER_S = 0.005
"""If no write in flight ends for this long, they wait for their callers, and are ignored."""


class WriteQueue:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._in_flight: set[Awaitable[object]] = set()
        self._stall_timer: asyncio.TimerHandle | None = None
        """Set while the queue waits for a write in flight to end."""
        self.new_waiter = self._loop.create_future

    def add(self, waiter: asyncio.Future[None], is_urgent: bool = False) -> None:
        """Wake a stream when its turn comes. A first token is urgent, and does not wait."""
        if is_urgent:
            _wake(waiter)
            return
        if not self._waiters:
            self._loop.call_soon(self._wake_next)
        self._waiters.append(waiter)

    async def next_turn(self) -> None:
        if self._waiters:
            self.add(waiter := self.new_waiter())
            await waiter

    async def track(self, writing: Awaitable[object]) -> None:
        """Await a write that gRPC's own threads carry out.

        Without a limit on those, the backlog would form inside gRPC, where it cannot be coalesced
        and where every new call waits behind it.
        """
        self._in_flight.add(writing)
        try:
            await writing
        finally:
            self._in_flight.discard(writing)
            if self._stall_timer:
                self._stall_timer.cancel()
                self._stall_timer = None
                self._loop.call_soon(self._wake_next)

    def _wake_next(self) -> None:
        if len(self._in_flight) >= _MAX_WRITES_IN_FLIGHT:
            self._stall_timer = self._loop.call_later(_BLOCKED_AFTER_S, self._skip_blocked_writes)
            return
        waiters = self._waiters
        for _ in range(min(len(waiters), _WRITES_PER_ITERATION)):
            _wake(waiters.popleft())
        if waiters:
            self._loop.call_soon(self._wake_next)

    def _skip_blocked_writes(self) -> None:
        self._stall_timer = None
        self._in_flight.clear()
        self._wake_next()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():  # Its call may have been cancelled.
        waiter.set_result(None)
