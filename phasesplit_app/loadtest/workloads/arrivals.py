"""Arrival times. The seed fixes their pattern, and the request rate only stretches it."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.workloads.workload import Workload

BURSTINESS = 3.0
"""Default coefficient of variation of bursty inter-arrival times. For Poisson it is 1."""


class Arrivals(StrEnum):
    REPLAY = "replay"
    POISSON = "poisson"
    BURSTY = "bursty"


class Schedule:
    """A workload's arrival times, replayed from its trace or drawn from a gamma distribution.

    If conversations start independently, only their first turns arrive. A later turn has the time
    of its first, and the load generator delays it until the turn before it has ended.
    """

    def __init__(
        self, workload: Workload, arrivals: Arrivals, burstiness: float = BURSTINESS
    ) -> None:
        self.name = f"bursty ({burstiness:g})" if arrivals == Arrivals.BURSTY else str(arrivals)
        talks = workload.conversations
        self._requests_per_arrival = each = talks.turns if talks and not talks.live else 1
        if arrivals == Arrivals.REPLAY:
            times = [item.arrival_s for item in workload.items if item.arrival_s is not None]
            if len(times) < len(workload.items):
                raise InvalidRequest("--arrivals replay needs a --trace with a time for each row.")
        else:
            generator = random.Random(f"arrivals {workload.seed}")
            shape = 1 / burstiness**2 if arrivals == Arrivals.BURSTY else 1
            gaps = (generator.gammavariate(shape, 1) for _ in workload.items[each::each])
            times = list(itertools.accumulate(gaps, initial=0.0))
        self._times = [time - times[0] for time in times]
        self._requests = len(workload.items)

    @property
    def natural_rate(self) -> float | None:
        """Requests per second before any stretching. None if all arrive at once."""
        requests = (len(self._times) - 1) * self._requests_per_arrival
        return requests / self._times[-1] if self._times[-1] else None

    def times_s(self, rate: float) -> list[float]:
        """Return the arrival times, stretched so that their mean rate is exactly `rate`."""
        stretch = (self.natural_rate or 0) / rate
        each = self._requests_per_arrival
        return [self._times[index // each] * stretch for index in range(self._requests)]


@dataclass(frozen=True)
class OfferedLoad:
    """A workload and how fast to send it: on a schedule, at a fixed concurrency, or both."""

    workload: Workload
    schedule: Schedule | None
    """None in a closed loop, where each request is sent when another ends."""
    rate: float | None
    concurrency: int | None
