"""A clock that jumps from event to event, and links that delay messages and keep their order."""

import heapq
import itertools


class Clock:
    def __init__(self):
        self.now_s = 0.0
        self._due = []
        self._order = itertools.count()

    def after(self, delay_s, action, *arguments):
        self.at(self.now_s + delay_s, action, *arguments)

    def at(self, time_s, action, *arguments):
        heapq.heappush(self._due, (time_s, next(self._order), action, arguments))

    def run_process(self, steps):
        """`steps` is a generator of the seconds to wait."""
        if (delay_s := next(steps, None)) is not None:
            self.after(delay_s, self.run_process, steps)

    def run_until(self, limit_s):
        """Return whether nothing is left to happen."""
        while self._due and self._due[0][0] <= limit_s:
            self.now_s, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        return not self._due


class Link:
    """Once it is cut, whatever is on its way is lost, and neither end is told."""

    def __init__(self, clock, delay_s):
        self.is_cut = False
        self._clock, self._delay_s = clock, delay_s
        self._last_arrival_s = {"up": 0, "down": 0}

    def send(self, direction, receive, message):
        arrival_s = max(self._last_arrival_s[direction], self._clock.now_s + self._delay_s())
        self._last_arrival_s[direction] = arrival_s
        self._clock.at(arrival_s, lambda: self.is_cut or receive(message))
