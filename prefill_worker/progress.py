"""How many of a sequence's tokens each layer has stored, and so may be sent."""

import asyncio
from collections.abc import Callable


class LayerProgress:
    def __init__(self, layers: int, computed_tokens: int) -> None:
        self.num_computed_tokens = [computed_tokens] * layers
        self._changed = asyncio.Event()

    def advance(self, last_layer: int, tokens: int) -> None:
        """Record that every layer up to `last_layer` has stored this many tokens."""
        for layer in range(last_layer + 1):
            self.num_computed_tokens[layer] = max(tokens, self.num_computed_tokens[layer])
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
