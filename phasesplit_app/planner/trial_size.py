"""Chooses how many requests, and how much of the cluster, a trial simulates.

Queues settle only after some time, so the requests that a trial needs grow with its rate. To bound
them, a large cluster is simulated in part, with that part's share of the rate.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from phasesplit_app.loadtest.workloads.workload import Workload

STEADY_STATE_LATENCIES = 10
"""Queues reach a steady state only if a trial lasts this many median end-to-end latencies."""
DEFAULT_REQUESTS, MAX_CHOSEN_REQUESTS = 3000, 20_000
_MIN_REQUESTS = 1500
"""With fewer, a p99 would rest on too few samples."""
_AFFORDABLE_REQUESTS = 4000
_MAX_SHARE = 0.75
"""A part any larger than this would save too little."""
_MIN_MACHINES, _MIN_POOL = 10, 3
"""A smaller part would queue much more than the whole cluster does."""
_LATENCY_MARGIN, _RATE_MARGIN = 1.1, 1.3
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class TrialSize(NamedTuple):
    """By default, a trial has the whole workload and the whole cluster."""

    duration_s: float = math.inf
    machine_share: float = 1.0
    workload_requests: int = 0
    """How long the workload should be, to cover rates somewhat above the expected one."""

    @classmethod
    def choose(cls, rate: float, median_e2e_s: float, machines: float) -> "TrialSize":
        """The arguments are what the answer is expected to have."""
        duration_s = median_e2e_s * STEADY_STATE_LATENCIES * _LATENCY_MARGIN
        if (requests := rate * duration_s) * _RATE_MARGIN <= DEFAULT_REQUESTS:
            return cls()
        share = max(_AFFORDABLE_REQUESTS / requests, _MIN_MACHINES / machines)
        share = share if share < _MAX_SHARE else 1
        wanted = math.ceil(requests * share * _RATE_MARGIN**2 / 100) * 100
        return cls(duration_s, share, min(wanted, MAX_CHOSEN_REQUESTS))

    def part_of(self, pools: Sequence[int]) -> list[int]:
        """Return the pool sizes to simulate, in nearly the same ratio as `pools`."""
        total = sum(pools)
        share = max(self.machine_share, _MIN_MACHINES / total)
        share = max(share, _MIN_POOL / min(filter(None, pools)))
        if share >= _MAX_SHARE:
            return list(pools)

        def distortion(part: list[int]) -> float:
            shares = [own / whole for own, whole in zip(part, pools, strict=True) if whole]
            return round(max(shares) / min(shares), 6)

        sizes = range(math.ceil(total * share), math.ceil(total * share * _RATE_MARGIN) + 1)
        return min(([round(n * size / total) for n in pools] for size in sizes), key=distortion)

    def requests(self, rate: float, available: int) -> int:
        return int(min(available, max(_MIN_REQUESTS, rate * self.duration_s)))


def shortened(workload: Workload, requests: int, keeps_order: bool) -> Workload:
    """Keep this many requests: the first ones, or else some from all over the workload.

    Either way a longer trial has all of a shorter one's, so the two differ little by chance.
    """
    indexes: Sequence[int] = range(len(workload.items))
    if not keeps_order:
        indexes = sorted(indexes, key=lambda index: index * _GOLDEN_RATIO % 1)
    return replace(workload, items=[workload.items[index] for index in sorted(indexes[:requests])])
