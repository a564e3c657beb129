"""Limits how many of a batch's requests are in flight, so that a suspect one can be sent alone."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class InFlight:
    """A first-come, first-served semaphore in which each holder brings its own limit."""

    def __init__(self) -> None:
        self._holders_by_limit: Counter[int] = Counter()
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def at_most(self, limit: int) -> AsyncIterator[None]:
        """Run the body while at most `limit` requests are in flight, including this one."""
        async with self._queue:
            while self._holders_by_limit.total() >= min([limit, *self._holders_by_limit]):
                self._released.clear()
                await self._released.wait()
            self._holders_by_limit[limit] += 1
        try:
            yield
        finally:
            self._holders_by_limit -= Counter([limit])  # This also drops a count of zero.
            self._released.set()
