"""The autoscaling decision: a pure function from the measured load to the pools' sizes."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.scheduling.autoscaling.capacity import Load
from router.scheduling.worker_state import Role

PHASES = (Role.PREFILL, Role.DECODE)
HISTORY_WINDOWS = 4
"""A pool shrinks only to a size that this many windows would each have allowed, and a trend must
hold through as many."""

_TARGET_UTILIZATION = 0.88
"""A new size keeps the workers at most this busy. A pool grows only once they would be fully busy,
and the gap between the two stops it from swinging between two sizes."""
_SHRINK_MARGIN_WORKERS = 0.2
"""This widens the gap where it is needed most: a small pool's load varies more by chance."""
_BURST_RATIO = 1.15
"""The most recent load is noisy, so it counts only when it exceeds the capacity by this factor."""

Sizes = Mapping[Role, int]


@dataclass(frozen=True)
class Demand:
    """What has been measured. Loads are the offered ones, so they include what had to wait."""

    recent: Load
    """Over the last quarter of a window."""
    windows: Sequence[Load] = ()
    """Over each of the last whole windows, oldest first. There are few after a router's start."""
    spare_workers: float = 0.0
    """The idle prefill capacity that the TTFT target needs."""
    efficiency: Load = field(default_factory=lambda: dict.fromkeys(PHASES, 1.0))
    """The share of its predicted throughput that a phase reached when the queue last grew."""
    start_windows: float = 0.0
    """The time that a new worker takes to start, in windows."""
    may_shrink: bool = True
    """False while the queue is late, and for a while after a pool has grown."""
    missing: Sizes = field(default_factory=dict)
    """Each pool's workers that are wanted and do not serve, as when they cannot start."""


@dataclass(frozen=True)
class Limits:
    min_sizes: Sizes
    max_sizes: Sizes
    """Only the pools that are autoscaled."""
    ranks: Sizes = field(default_factory=dict)
    """Each pool's tensor-parallel degree, if it is not 1."""
    max_ranks: float = math.inf

    def ranks_of(self, sizes: Sizes) -> int:
        return sum(size * self.ranks.get(role, 1) for role, size in sizes.items())

    def may_add(self, sizes: Sizes, pool: Role) -> bool:
        has_room = self.ranks_of(sizes) + self.ranks.get(pool, 1) <= self.max_ranks
        return has_room and sizes[pool] < self.max_sizes.get(pool, 0)

    def may_remove(self, sizes: Sizes, pool: Role) -> bool:
        return pool in self.max_sizes and sizes[pool] > self.min_sizes[pool]


class Decision(NamedTuple):
    sizes: Sizes
    reason: str


def phase_groups(shares_workers: bool) -> list[tuple[Role, ...]]:
    """The phases that are sized together. If a policy moves workers between the pools, only their
    total matters."""
    return [PHASES] if shares_workers else [(phase,) for phase in PHASES]


def workers_for(group: Sequence[Role], sizes: Sizes) -> float:
    """The workers that serve these phases. A mixed worker counts half for each."""
    return sum(sizes.get(phase, 0) + sizes.get(Role.MIXED, 0) / 2 for phase in group)


def decide(demand: Demand, sizes: Sizes, limits: Limits, shares_workers: bool) -> Decision | None:
    """Return new sizes, or None to keep these.

    `sizes` includes the workers that are still starting, so the same load never calls for them
    twice. The queue's length does not count either: it goes on growing until they are up.
    """
    new_sizes, reasons = dict(sizes), []
    for group in phase_groups(shares_workers):
        before = dict(new_sizes)
        reason = _resize(group, demand, new_sizes, limits)
        if new_sizes != before:
            reasons.append(reason)
    return Decision(new_sizes, "; ".join(reasons)) if reasons else None


def _resize(group: Sequence[Role], demand: Demand, sizes: dict[Role, int], limits: Limits) -> str:
    """Change the group's entries in `sizes`, and return why."""

    def needed(load: Load) -> float:
        spare = demand.spare_workers if Role.PREFILL in group else 0
        return sum(load[phase] / demand.efficiency[phase] for phase in group) + spare

    def surplus(pool: Role) -> float:
        load = demand.windows[-1] if demand.windows else demand.recent
        return sizes[pool] - load[pool] / demand.efficiency[pool]

    history, recent = list(map(needed, demand.windows)), needed(demand.recent)
    # The last window's mean is half a window old.
    rise = _rise_per_window(history) * (0.5 + demand.start_windows)
    expected = history[-1] + rise if history else 0.0
    is_burst = recent / _BURST_RATIO > expected
    wanted, workers = max(expected, recent / _BURST_RATIO), workers_for(group, sizes)
    if wanted > workers:
        while workers_for(group, sizes) < wanted / _TARGET_UTILIZATION and (
            pools := [pool for pool in group if limits.may_add(sizes, pool)]
        ):
            sizes[min(pools, key=surplus)] += 1
    elif demand.may_shrink and len(history) >= HISTORY_WINDOWS:
        wanted = max(wanted, *history)
        enough = wanted / _TARGET_UTILIZATION + _SHRINK_MARGIN_WORKERS
        missing = Counter({pool: demand.missing.get(pool, 0) for pool in group})
        while workers_for(group, sizes) - 1 >= enough:
            # Missing workers go first, and one that serves only if the others that serve suffice.
            can_spare = workers_for(group, sizes) - missing.total() - 1 >= enough
            pools = [p for p in group if limits.may_remove(sizes, p) and (missing[p] or can_spare)]
            if not pools:
                break
            pool = max(pools, key=lambda each: (missing[each] > 0, surplus(each)))
            sizes[pool] -= 1
            missing[pool] = max(0, missing[pool] - 1)

    reason = f"{' and '.join(group)} would keep {wanted:.1f} of {workers:g} workers busy"
    if rise and not is_burst:
        reason += ", if the load goes on rising"
    if (efficiency := min(demand.efficiency[phase] for phase in group)) < _TARGET_UTILIZATION:
        reason += f", as the queue grew at {efficiency:.0%} of the throughput that steps predict"
    return reason


def _rise_per_window(history: Sequence[float]) -> float:
    """The least rise between consecutive windows. A single jump in the load is then no trend."""
    if len(history) < HISTORY_WINDOWS:
        return 0.0
    return max(0.0, min(later - earlier for earlier, later in itertools.pairwise(history)))
