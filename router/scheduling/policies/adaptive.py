"""The default policy: split fully while the SLO is safe, and less as far as the TTFT needs it.

Any worker can prefill, but one that has streams must keep its steps within the ITL target, and so
prefills in small chunks. That costs it the same however few streams it has. So:

- A prompt goes to the prefill pool. While the TTFT target is at risk, decode workers take prompts
  too, in the time that their streams leave free in each step.
- A stream goes to the decode pool, and to a prefill worker only if it would miss the ITL target
  there. While the TTFT target is at risk, streams are packed onto as few workers as possible.

Under light load this is a full split, and with every worker doing both it is no split at all.
"""

import math

from phasesplit.core.step_cost import StepCostModel, StepLimits
from router.scheduling.backlog import is_ready_for, may_wait_on
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.placement import Demand, Placement, Reason, reason_for
from router.scheduling.policies import cache_affinity
from router.scheduling.policies.cache_affinity import fastest
from router.scheduling.policies.forecast import Forecast
from router.scheduling.worker_state import Role, WorkerState

_PREFILL_STEP_TTFT_SHARE = 1 / 8
"""A prefill-only step takes at most this share of the TTFT target: new prompts wait for it."""
_MIN_PREFILL_STEP_RATIO = 5
"""It may always take this many times its fixed cost, up to half of the TTFT target. Shorter steps
would mostly read weights, and miss a tight target even on an idle worker."""
_AT_RISK_TTFT_SHARE = 1 / 4
"""The TTFT target is at risk above this share. The margin is for the prompts still to come."""
_PACKED_ITL_RATIO = 0.9
"""Streams are packed up to this share of the ITL target. The margin is for their growth."""
_TIGHT_ITL_STEP_RATIO = 4
"""The ITL target is tight if it is under this many times every prefill worker's fixed cost of a
step. One stream on such a worker can halve its prefill rate."""
_TIGHT_ITL_MAX_TAIL_FACTOR = 1.1
"""At a tight ITL target, a decode worker's tail factor is capped at this before a stream is sent
to a prefill worker. Otherwise a noisy machine's rare slow steps would cost half of the prefill."""


def step_limits(slo: Slo, cost_model: StepCostModel) -> StepLimits:
    efficient_s = min(cost_model.step_s * _MIN_PREFILL_STEP_RATIO, slo.ttft_s / 2)
    prefill_step_s = max(slo.itl_s, slo.ttft_s * _PREFILL_STEP_TTFT_SHARE, efficient_s)
    return StepLimits(slo.itl_s, prefill_step_s)


def place(cluster: ClusterState, demand: Demand) -> Placement | None:
    return _Decision(cluster, demand).placement()


def better_decode_worker(
    cluster: ClusterState, demand: Demand, current: WorkerState
) -> WorkerState | None:
    """Where to move a running stream that slows a prefill worker, or misses the ITL target."""
    forecast = Forecast(cluster, demand)
    pool = [each for each in cluster.decode_pool if each is not current]
    pool = [each for each in pool if demand.can_transfer(current, each)]
    pool = [each for each in pool if forecast.itl_ratio(each) <= _PACKED_ITL_RATIO]
    return min(demand.fitting(pool, generates=True), key=forecast.step_s, default=None)


def should_shed_streams(worker: WorkerState) -> bool:
    is_too_slow = worker.decode_s * worker.cost_model.tail_factor > worker.limits.itl_s
    return bool(worker.load.num_running_decodes) and (worker.role is Role.PREFILL or is_too_slow)


class _Decision:
    def __init__(self, cluster: ClusterState, demand: Demand) -> None:
        self._cluster, self._demand = cluster, demand
        self._forecast = forecast = Forecast(cluster, demand)
        self._holder = cache_affinity.history_holder(cluster, demand, forecast)
        self._prefill_pool = demand.fitting(cluster.prefill_pool, generates=False)
        own_ttft_s = min(map(forecast.ttft_s, self._prefill_pool), default=float("inf"))
        self._pool_ttft_s = max(own_ttft_s, cluster.predicted_wait_s)
        """The predicted TTFT if only the prefill pool took prompts, and this one went last."""
        # An idle cluster always splits, which also keeps the transfer time measured.
        self._is_idle = not any(worker.load.sequences for worker in cluster.workers.values())
        is_late = self._pool_ttft_s > cluster.slo.ttft_s * _AT_RISK_TTFT_SHARE
        self._is_ttft_at_risk = is_late and not (self._is_idle and self._prefill_pool)

    def placement(self) -> Placement | None:
        cluster, demand, holder = self._cluster, self._demand, self._holder
        is_follow_up = holder and cache_affinity.is_short_follow_up(cluster, holder, self._forecast)
        if holder and is_follow_up and may_wait_on(cluster, holder, demand):
            return Placement(holder, holder, Reason.HISTORY)
        if not (prefill := self._prefill_worker()):
            return None
        if demand.wants_one_token:
            is_borrowed = prefill.role is Role.DECODE
            reason = reason_for(cluster, prefill, prefill) if is_borrowed else Reason.ONE_TOKEN
            return Placement(prefill, prefill, reason)
        if self._has_no_kv_link(prefill):
            workers = demand.fitting(cluster.decode_pool, generates=True) or cluster.serving
            return self._on_one_worker(workers, Reason.NO_KV_TRANSFER)
        if not (decode := self._decode_worker(prefill)):
            return self._on_one_worker(cluster.serving)
        redundant = cache_affinity.redundant_copy(prefill, decode, demand, self._forecast)
        return Placement(prefill, decode, reason_for(cluster, prefill, decode), redundant)

    def _prefill_worker(self) -> WorkerState | None:
        """The worker that gives the soonest first token, or None if the prompt should wait."""
        forecast, workers = self._forecast, self._prefill_pool
        if self._is_ttft_at_risk:
            helpers = [each for each in self._cluster.decode_pool if each.role is Role.DECODE]
            helpers = self._demand.fitting(helpers, generates=False)
            workers = workers + [w for w in helpers if forecast.ttft_s(w) <= self._pool_ttft_s]
        if not (best := fastest(self._ready(workers), forecast.ttft_s, self._demand)):
            return None
        # A worker whose cache or speed saves half of the work is worth a wait, unless that puts
        # the TTFT target at risk.
        work_s, risk_s = forecast.work_s(best), self._cluster.slo.ttft_s * _AT_RISK_TTFT_SHARE
        limit_s = max(forecast.ttft_s(best) + work_s, risk_s)
        much_faster = [each for each in workers if forecast.work_s(each) <= work_s / 2]
        in_time = [each for each in much_faster if forecast.ttft_s(each) <= limit_s]
        in_time = [each for each in in_time if may_wait_on(self._cluster, each, self._demand)]
        return fastest(in_time, forecast.ttft_s, self._demand) or best

    def _decode_worker(self, prefill: WorkerState) -> WorkerState | None:
        """The worker to decode on, which may be `prefill` itself."""
        demand, forecast = self._demand, self._forecast
        workers = [w for w in self._cluster.serving if w is prefill or self._takes_kv(prefill, w)]
        workers = demand.fitting(workers, generates=True)
        within_itl = [each for each in workers if self._meets_itl(prefill, each)]
        if self._holder in within_itl:
            return self._holder
        decoders = [each for each in within_itl if each.role is Role.DECODE]
        packed = [each for each in decoders if forecast.itl_ratio(each) <= _PACKED_ITL_RATIO]
        if packed and self._is_ttft_at_risk:
            return max(packed, key=forecast.step_s)
        decoders = decoders or [each for each in within_itl if each.role is Role.MIXED]
        if not decoders and self._is_itl_target_tight():
            pool = [each for each in workers if each.role is Role.DECODE]
            decoders = [w for w in pool if self._meets_itl(prefill, w, _TIGHT_ITL_MAX_TAIL_FACTOR)]
        return (
            fastest(decoders, forecast.reply_s, demand)
            # Prefer a prefill worker that has streams already, so that no further one is slowed.
            or max(within_itl, key=lambda w: (w.load.num_decodes, w is prefill), default=None)
            # No worker can meet the ITL target, so take the one with the shortest step.
            or fastest(workers, forecast.step_s, demand)
        )

    def _on_one_worker(
        self, workers: list[WorkerState], reason: Reason | None = None
    ) -> Placement | None:
        workers = self._ready(self._demand.fitting(workers, generates=True))
        if not (worker := fastest(workers, self._forecast.ttft_s, self._demand)):
            return None
        return Placement(worker, worker, reason or reason_for(self._cluster, worker, worker))

    def _ready(self, workers: list[WorkerState]) -> list[WorkerState]:
        return [each for each in workers if is_ready_for(self._cluster, each, self._demand)]

    def _meets_itl(
        self, prefill: WorkerState, decode: WorkerState, max_tail_factor: float = math.inf
    ) -> bool:
        is_late = decode is not prefill and self._forecast.is_transfer_too_slow(decode)
        return self._is_idle or (
            self._forecast.itl_ratio(decode, max_tail_factor) <= 1 and not is_late
        )

    def _is_itl_target_tight(self) -> bool:
        tight_step_s = self._cluster.slo.itl_s / _TIGHT_ITL_STEP_RATIO
        return all(each.cost_model.step_s > tight_step_s for each in self._prefill_pool)

    def _takes_kv(self, prefill: WorkerState, decode: WorkerState) -> bool:
        # A transfer between two mixed workers would not separate the phases.
        are_alike = prefill.role is Role.MIXED and decode.role is Role.MIXED
        return not are_alike and self._demand.can_transfer(prefill, decode)

    def _has_no_kv_link(self, prefill: WorkerState) -> bool:
        """Whether transfers from this prefill worker have failed to every decode worker."""
        decoders = self._cluster.decode_pool
        has_link = any(self._demand.can_transfer(prefill, each) for each in decoders)
        return prefill.role is Role.PREFILL and bool(decoders) and not has_link
