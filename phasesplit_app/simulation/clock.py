"""A simulated clock, which jumps from one scheduled event to the next."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    @property
    def is_empty(self) -> bool:
        return not self._due

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now_s + delay_s, action, *arguments)

    def at(self, time_s: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._due, (time_s, next(self._order), action, arguments))

    def run_process(self, steps: Iterator[float]) -> None:
        """Run a generator as a simulated process. Each value that it yields is seconds to sleep."""
        if (delay_s := next(steps, None)) is not None:
            self.after(delay_s, self.run_process, steps)

    def run_until(self, limit_s: float) -> bool:
        """Run the events that are due by `limit_s`. Return whether none is left."""
        while self._due and self._due[0][0] <= limit_s:
            self.now_s, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        return self.is_empty
