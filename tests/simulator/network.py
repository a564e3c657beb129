"""Links that delay messages and keep their order."""


class Link:
    """Once it is cut, whatever is on its way is lost, and neither end is told."""

    def __init__(self, clock, delay_s):
        self.is_cut = False
        self._clock, self._delay_s = clock, delay_s
        self._last_arrival_s = {"up": 0, "down": 0}

    @property
    def is_quiet(self):
        return not self.is_cut and max(self._last_arrival_s.values()) <= self._clock.now_s

    def send(self, direction, receive, message):
        arrival_s = max(self._last_arrival_s[direction], self._clock.now_s + self._delay_s())
        self._last_arrival_s[direction] = arrival_s
        self._clock.at(arrival_s, lambda: self.is_cut or receive(message))
