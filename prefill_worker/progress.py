"""How many of a sequence's tokens each layer has stored, and so may be sent.

The event loop writes it, and the threads that send the KV wait for it.
"""

import threading
from collections.abc import Callable


class LayerProgress:
    def __init__(self, layers: int, computed_tokens: int) -> None:
        self.num_computed_tokens = [computed_tokens] * layers
        self._changed = threading.Condition()

    def advance(self, last_layer: int, tokens: int) -> None:
        """Record that every layer up to `last_layer` has stored this many tokens."""
        for layer in range(last_layer + 1):
            self.num_computed_tokens[layer] = max(tokens, self.num_computed_tokens[layer])
        self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Return whether the condition came true in time."""
        with self._changed:
            return self._changed.wait_for(condition, timeout_s)
