"""Keeps a worker's step-time model right while its thread count changes."""

from phasesplit.core.step_cost import Pace, Work


class ThreadScaling:
    """The scheduler's model is always for the worker's guaranteed threads.

    Borrowed cores can be taken back at any time, so plans and forecasts must not count on them.
    A step on another number of threads updates a model of its own. That one bounds the scheduler's,
    because N times the threads make a step between 1 and N times as fast.
    """

    def __init__(self, guaranteed_threads: int) -> None:
        self._guaranteed_threads = guaranteed_threads
        self._other_paces: dict[int, Pace] = {}

    def for_guaranteed(self, pace: Pace, threads: int) -> Pace:
        """Return the scheduler's model, rescaled if a neighbour has started or stopped."""
        if threads == self._guaranteed_threads:
            return pace
        self._other_paces[self._guaranteed_threads] = pace
        rescaled = self._other_paces.pop(threads, pace.scaled(self._guaranteed_threads / threads))
        self._guaranteed_threads = threads
        return rescaled

    def after_step(self, pace: Pace, threads: int, work: Work, took_s: float) -> Pace:
        """Return the scheduler's model after a step on other than the guaranteed threads."""
        ratio = threads / self._guaranteed_threads
        other = self._other_paces.get(threads, pace.scaled(1 / ratio)).corrected(work, took_s)
        self._other_paces[threads] = other
        low, high = other.scaled(min(1, ratio)), other.scaled(max(1, ratio))
        return Pace._make(map(min, map(max, pace, low), high))._replace(jitter=pace.jitter)
