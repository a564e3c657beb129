"""An event loop that skips its waits, so that delays are exact and cost nothing."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        # Loopback delivers at once, so if nothing is ready, only time can bring more.
        if not (events := super().select(0 if timeout is not None else None)):
            self.now_s += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())

    def time(self):
        return self._selector.now_s

    def stall(self, seconds):
        """As if the loop's thread had been busy."""
        self._selector.now_s += seconds


def run_virtually(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)
