"""How far a hand-off's KV has been computed, for the transfer that follows close behind."""

import asyncio
from collections.abc import Callable


class Progress:
    def __init__(self, layers: int, cached_tokens: int) -> None:
        self.stored_tokens = [cached_tokens] * layers
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()

    async def wait_for(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Return whether the condition came true in time."""
        try:
            async with asyncio.timeout(timeout_s):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True
