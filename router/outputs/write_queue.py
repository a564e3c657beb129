"""Coalesces a stream's tokens into fewer writes when the process is behind.

A write costs several times more than receiving and detokenizing a token. So streams take turns,
and only a few write in each iteration of the event loop, between which new tokens are received. A
process that keeps up empties the queue before the next step, and writes each token by itself. In
one that does not, a stream's tokens collect while it waits, and go out in one write.
"""

import asyncio
from collections import deque

_WRITES_PER_ITERATION = 8


class WriteQueue:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: deque[asyncio.Future[None]] = deque()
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

    def _wake_next(self) -> None:
        waiters = self._waiters
        for _ in range(min(len(waiters), _WRITES_PER_ITERATION)):
            _wake(waiters.popleft())
        if waiters:
            self._loop.call_soon(self._wake_next)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():  # Its call may have been cancelled.
        waiter.set_result(None)
