"""The CPU time that serving takes outside the workers' steps: in the router, and for messages.

It delays each request, takes time from CPU workers, and limits the size of a cluster.
"""

import math
from typing import NamedTuple

from phasesplit_app.simulation.cluster import Overheads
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
_SHORT_REQUEST_S = 3.4e-3
_PROMPT_TOKEN_S = (_ONE_PROCESS.request_s - _SHORT_REQUEST_S) / 2048  # Its prompts are this long.
# From the CPU time of the threads of two CPU workers, in load tests with and without hand-offs.
_WORKER_REPORT_S, _KV_CHUNK_S, _KV_BYTE_S = 5e-4, 4e-3, 1e-9


def router_delay_s(prompt_tokens: int) -> float:
    """What the router adds to a request's TTFT."""
    return _SHORT_REQUEST_S + _PROMPT_TOKEN_S * prompt_tokens


def cpu_worker_overheads(threads: int, kv_token_bytes: int) -> Overheads:
    """CPU workers use every core, so the router's work and their own messages delay their steps."""
    costs_s = Overheads(
        request_s=_SHORT_REQUEST_S,
        prompt_token_s=_PROMPT_TOKEN_S,
        output_token_s=_ONE_PROCESS.token_s,
        step_s=_ONE_PROCESS.report_s + _WORKER_REPORT_S,
        kv_chunk_s=_KV_CHUNK_S,
        kv_token_s=_KV_BYTE_S * kv_token_bytes,
    )
    return Overheads._make(each / threads for each in costs_s)


class RouterLoad(NamedTuple):
    """The cores that a layout would need in the router. Trials assume that it has them."""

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
