"""When requests are sent. A seed fixes the pattern, and a rate only stretches it."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.workloads.workload import Workload

BURSTINESS = 3.0
"""Bursty gaps' standard deviation over their mean. For Poisson arrivals it is 1."""


class Arrivals(StrEnum):
    REPLAY = "replay"
    POISSON = "poisson"
    BURSTY = "bursty"


class Schedule:
    def __init__(
        self, workload: Workload, arrivals: Arrivals, burstiness: float = BURSTINESS
    ) -> None:
        self.name = f"bursty ({burstiness:g})" if arrivals == Arrivals.BURSTY else str(arrivals)
        if arrivals == Arrivals.REPLAY:
            times = [item.arrival_s for item in workload.items if item.arrival_s is not None]
            if len(times) < len(workload.items):
                raise InvalidRequest(
                    "--arrivals replay needs a --trace with a time for each of the requests."
                )
        else:
            generator = random.Random(f"arrivals {workload.seed}")
            shape = 1 / burstiness**2 if arrivals == Arrivals.BURSTY else 1
            gaps = (generator.gammavariate(shape, 1) for _ in workload.items[1:])
            times = list(itertools.accumulate(gaps, initial=0.0))
        self._times = [time - times[0] for time in times]

    @property
    def natural_rate(self) -> float | None:
        """None if everything arrives at once."""
        return (len(self._times) - 1) / self._times[-1] if self._times[-1] else None

    def times_s(self, rate: float) -> list[float]:
        """The mean rate is exactly this, however the dice fell."""
        stretch = (self.natural_rate or 0) / rate
        return [time * stretch for time in self._times]


@dataclass(frozen=True)
class OfferedLoad:
    workload: Workload
    schedule: Schedule | None
    """None at a fixed concurrency."""
    rate: float | None
    concurrency: int | None
