"""Projects the CPU time that a layout would take in the router, which is not simulated."""

import math
from typing import NamedTuple

from router.settings import MAX_FRONTENDS

BUSY_CORES = 0.7
"""The most that a process should use, since it cannot use a second core."""


class _Costs(NamedTuple):
    request_s: float
    token_s: float
    report_s: float

    def cores(self, rates: tuple[float, float, float]) -> float:
        return sum(cost_s * per_s for cost_s, per_s in zip(self, rates, strict=True))


# From `make bench-router`, over gRPC and with a write for each token. See docs/planning.md.
_ONE_PROCESS = _Costs(7.3e-3, 9.9e-5, 2.3e-4)
_FRONT_END = _Costs(5.3e-3, 8.9e-5, 0)
_SCHEDULER = _Costs(3.2e-3, 1.0e-6, 1.4e-4)


class RouterLoad(NamedTuple):
    gpus: int
    """The layout's size. A CPU worker counts as one."""
    one_process_cores: float
    front_end_cores: float
    scheduler_cores: float

    @classmethod
    def of(
        cls, gpus: int, requests_per_s: float, tokens_per_s: float, reports_per_s: float
    ) -> "RouterLoad":
        rates = (requests_per_s, tokens_per_s, reports_per_s)
        return cls(gpus, *(each.cores(rates) for each in (_ONE_PROCESS, _FRONT_END, _SCHEDULER)))

    @property
    def frontends(self) -> int:
        """The value for --frontends."""
        if self.one_process_cores <= BUSY_CORES:
            return 0
        return min(math.ceil(self.front_end_cores / BUSY_CORES), MAX_FRONTENDS)

    @property
    def max_gpus_one_process(self) -> int:
        """How far the cluster could grow, with the same load on each GPU."""
        return int(self.gpus * BUSY_CORES / self.one_process_cores)

    @property
    def max_gpus_with_frontends(self) -> int:
        cores = max(self.scheduler_cores, self.front_end_cores / MAX_FRONTENDS)
        return int(self.gpus * BUSY_CORES / cores)
