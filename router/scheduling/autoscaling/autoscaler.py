"""Keeps the recent history of the load, and asks `decide` for the pools' sizes."""

import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from phasesplit.core.step_cost import StepCostModel
from router.scheduling.autoscaling.capacity import Capacity, Load, spare_workers, typical_at_prefill
from router.scheduling.autoscaling.decision import (
    HISTORY_WINDOWS,
    PHASES,
    Demand,
    Limits,
    Sizes,
    decide,
    phase_groups,
    workers_for,
)
from router.scheduling.autoscaling.traffic import Traffic, TrafficMeter
from router.scheduling.cluster_state import ClusterState
from router.scheduling.worker_state import Role, WorkerState

WINDOW_S = 120.0
"""The default time over which the load is averaged."""
MIN_WINDOW_S = 4.0

_SAMPLE_S = 1.0
_PERIODS_PER_WINDOW = 12
"""The history is kept in periods, and there is a decision at the end of each."""
_RECENT_PERIODS = 3
_WARM_UP_WINDOWS = 1.0
"""A new worker's step times are not trusted for this long."""
_MAX_START_WINDOWS = 3.0
_MIN_EFFICIENCY = 0.2
_EFFICIENCY_DOUBLING_WINDOWS = 60
"""What limited the throughput may pass, so a low efficiency is slowly forgotten."""

_log = logging.getLogger(__name__)


class _Period(NamedTuple):
    """One period's traffic, converted to load with the step times that were measured then."""

    traffic: Traffic
    offered: Load
    served: Load


class Autoscaler:
    def __init__(self, cluster: ClusterState, now_s: float, window_s: float = WINDOW_S) -> None:
        self.meter = TrafficMeter(cluster, now_s)
        self._cluster = cluster
        self._window_s = window_s
        self._periods: deque[_Period] = deque(maxlen=HISTORY_WINDOWS * _PERIODS_PER_WINDOW)
        self._samples: list[Traffic] = []
        self._sampled_s = self._period_began_s = now_s
        self._efficiency: Load = dict.fromkeys(PHASES, 1.0)
        self._joined_s: dict[WorkerState, float] = {}
        self._changed_s = -math.inf
        """When a worker last began or ceased to serve."""
        self._grew_s = -math.inf
        self._is_growing = False
        self._start_s = window_s
        """How long the last growth took."""

    def tick(self, now_s: float, sizes: Sizes, limits: Limits) -> Sizes | None:
        """Return new sizes for the pools, if they should change. Call this at least every second.

        `sizes` are the wanted ones, which the pools may not have reached.
        """
        period_s = self._window_s / _PERIODS_PER_WINDOW
        if now_s - self._sampled_s < min(_SAMPLE_S, period_s):
            return None
        self._sampled_s = now_s
        if not self._cluster.serving:
            self.meter.sample(now_s, StepCostModel())  # It only lets go of the requests that ended.
            return None
        self._follow_workers(now_s, sizes)
        slo = self._cluster.slo
        prefill = typical_at_prefill(self._warm_workers(Role.PREFILL, now_s), slo)
        self._samples.append(self.meter.sample(now_s, prefill.cost_model))
        if now_s - self._period_began_s < period_s:
            return None
        traffic, self._samples, self._period_began_s = Traffic.total(self._samples), [], now_s
        history = Traffic.total([traffic, *(each.traffic for each in self._periods)])
        self.meter.mean_reply_tokens = history.generated_tokens / max(1, history.started_replies)
        capacity = Capacity.of(prefill, self._warm_workers(Role.DECODE, now_s), slo, history)
        self._periods.append(_Period(traffic, capacity.offered(traffic), capacity.served(traffic)))
        if len(self._periods) < _RECENT_PERIODS:
            return None
        return self._decide(self._demand(history, sizes, now_s), sizes, limits, now_s)

    def _decide(self, demand: Demand, sizes: Sizes, limits: Limits, now_s: float) -> Sizes | None:
        if not (decision := decide(demand, sizes, limits, self._cluster.allows_borrowing)):
            return None
        new_sizes, reason = decision
        if any(new_sizes[pool] > sizes[pool] for pool in PHASES):
            self._grew_s, self._is_growing = now_s, True
        changed = (pool for pool in PHASES if new_sizes[pool] != sizes[pool])
        changes = " and ".join(f"{p} from {sizes[p]} to {new_sizes[p]}" for p in changed)
        _log.info("Autoscaling %s: %s.", changes, reason)
        return new_sizes

    def _demand(self, history: Traffic, sizes: Sizes, now_s: float) -> Demand:
        self._measure_efficiency(now_s)
        offered, size = [each.offered for each in self._periods], _PERIODS_PER_WINDOW
        firsts = range(len(offered) % size, len(offered), size)
        return Demand(
            _mean(offered[-_RECENT_PERIODS:]),
            [_mean(offered[first : first + size]) for first in firsts],
            spare_workers(history, self._cluster.slo),
            dict(self._efficiency),
            self._start_s / self._window_s,
            may_shrink=now_s - self._grew_s >= HISTORY_WINDOWS * self._window_s
            and not self.meter.late_request,
            missing=Counter(sizes) - Counter(each.pool for each in self._cluster.serving),
        )

    def _follow_workers(self, now_s: float, sizes: Sizes) -> None:
        serving = self._cluster.serving
        if self._joined_s.keys() != set(serving):
            # Those that the autoscaler finds at its start have usually been running for long.
            joined_s = self._changed_s = now_s if self._joined_s else -math.inf
            self._joined_s = {each: self._joined_s.get(each, joined_s) for each in serving}
        if self._is_growing and len(serving) >= sum(sizes.values()):
            self._is_growing = False
            self._start_s = min(now_s - self._grew_s, _MAX_START_WINDOWS * self._window_s)

    def _warm_workers(self, pool: Role, now_s: float) -> list[WorkerState]:
        """This goes by the pool and not by the role, since the pool says what a new worker is."""
        workers = [each for each in self._joined_s if each.pool is pool] or list(self._joined_s)
        warm_since_s = now_s - _WARM_UP_WINDOWS * self._window_s
        return [each for each in workers if self._joined_s[each] <= warm_since_s] or workers

    def _measure_efficiency(self, now_s: float) -> None:
        """While the queue stays late, the workers are doing all that they can. If that is less
        than their step times predict, something else limits them, such as the KV transfer."""
        recovery = 2 ** (1 / (_EFFICIENCY_DOUBLING_WINDOWS * _PERIODS_PER_WINDOW))
        steady_s = now_s - self._changed_s - _WARM_UP_WINDOWS * self._window_s
        periods = list(self._periods)[-_PERIODS_PER_WINDOW:]
        recent = Traffic.total(each.traffic for each in periods[-_RECENT_PERIODS:])
        is_saturated = recent.late_s >= recent.duration_s and steady_s >= recent.duration_s
        served = [each.served for each in periods]
        recent_served, window_served = _mean(served[-_RECENT_PERIODS:]), _mean(served)
        sizes = Counter(each.pool for each in self._joined_s)
        for group in phase_groups(self._cluster.allows_borrowing):
            workers = max(0.5, workers_for(group, sizes))
            reached = sum(recent_served[phase] for phase in group) / workers
            # The whole window guards against a short dip, which would call for too many workers.
            sustained = sum(window_served[phase] for phase in group) / workers
            for phase in group:
                is_limit = is_saturated and (len(group) > 1 or self._holds_up_queue(phase))
                efficiency = sustained if is_limit else self._efficiency[phase] * recovery
                self._efficiency[phase] = min(max(efficiency, reached, _MIN_EFFICIENCY), 1.0)

    def _holds_up_queue(self, phase: Role) -> bool:
        """With fixed pools: whether a phase is the bottleneck. A full pool is, or else prefill."""
        assert self.meter.late_request
        demand, cluster = self.meter.late_request.demand, self._cluster
        is_decode_full = not demand.fitting(cluster.decode_pool, generates=True)
        if phase is Role.DECODE:
            return is_decode_full
        return not is_decode_full or not demand.fitting(cluster.prefill_pool, generates=False)


def _mean(loads: Sequence[Load]) -> Load:
    return {phase: max(0.0, fmean(load[phase] for load in loads)) for phase in PHASES}
