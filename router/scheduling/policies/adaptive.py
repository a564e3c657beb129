"""The default policy: split each request while that meets the SLO, and borrow workers when not.

`place` tries a short list of rules, and the first that gives a placement wins.

A worker with even one decoding sequence must keep its steps within the ITL target, and so prefills
more slowly. So while the prefill pool is behind, decodes are packed onto few workers, which leaves
the others free to prefill.
"""

from collections.abc import Callable, Sequence

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.step_cost import StepLimits
from router.scheduling.cluster_state import ClusterState, Role, Slo, WorkerState
from router.scheduling.placement import Demand, Placement, Reason, reason_for
from router.scheduling.policies.forecast import Forecast

_PREFILL_STEP_TTFT_SHARE = 1 / 8
"""A prefill-only step takes at most this share of the TTFT target: new prompts wait for it."""
_TIE_RATIO = 1.2
"""Predicted times within this ratio of the best count as equal."""
_SMALL_REPLY_SHARE = 1 / 8
"""A reply under this share of its prompt is cheap to prefill again on the next turn."""
_SYSTEM_PROMPT_BRANCHES = 8
"""A prefix that this many prompts have branched from counts as a system prompt."""


def step_limits(slo: Slo) -> StepLimits:
    prefill_step_s = max(slo.itl_s, slo.ttft_s * _PREFILL_STEP_TTFT_SHARE)
    return StepLimits(slo.itl_s, prefill_step_s)


def place(cluster: ClusterState, demand: Demand) -> Placement | None:
    decision = _Decision(cluster, demand)
    return (
        decision.continue_conversation()
        or decision.prefill_single_token()
        or decision.split()
        or decision.run_on_one_worker()
    )


class _Decision:
    """One request's placement. The public methods are the rules."""

    def __init__(self, cluster: ClusterState, demand: Demand) -> None:
        self._cluster, self._demand = cluster, demand
        self._prefill_pool, self._decode_pool = cluster.prefill_pool, cluster.decode_pool
        self._forecast = Forecast(cluster, demand, self._prefill_pool)
        self._holder = self._history_holder()
        """The decode worker that has the conversation's earlier turns cached, if any."""
        self._own_prefill = self._best_prefill(self._prefill_pool, generates=False)
        """The best worker in the prefill pool."""
        self._prefill, self._dedicated = self._borrow_if_behind(self._own_prefill)
        """The worker to prefill on, which may be borrowed, and a decode worker kept free of
        prefills."""

    def continue_conversation(self) -> Placement | None:
        """Run a follow-up turn on the decode worker that has the earlier turns cached."""
        holder, other = self._holder, self._own_prefill
        if holder and (other is None or self._continues_history(holder, instead_of=other)):
            return Placement(holder, holder, Reason.HISTORY)
        return None

    def prefill_single_token(self) -> Placement | None:
        """A request for one token needs no decode worker."""
        if not ((prefill := self._prefill) and self._demand.wants_one_token):
            return None
        if prefill.role is Role.DECODE:
            return self._placed(prefill, prefill)
        return Placement(prefill, prefill, Reason.ONE_TOKEN)

    def split(self) -> Placement | None:
        """The usual case: prefill on the best worker, and decode where the ITL target is met."""
        prefill = self._prefill
        if prefill and not self._is_cut_off() and (decode := self._decode_worker_for(prefill)):
            return self._placed(prefill, decode)
        return None

    def run_on_one_worker(self) -> Placement | None:
        """No pair of workers has room or can transfer KV, so one worker runs both phases."""
        if self._is_cut_off():
            worker = self._best_prefill(self._decode_pool, generates=True)
            return Placement(worker, worker, Reason.NO_KV_TRANSFER) if worker else None
        worker = self._best_prefill(self._cluster.serving, generates=True)
        return self._placed(worker, worker) if worker else None

    def _borrow_if_behind(
        self, prefill: WorkerState | None
    ) -> tuple[WorkerState | None, WorkerState | None]:
        """Return the worker to prefill on, and a decode worker that is kept free of prefills."""
        is_behind = prefill is None or self._forecast.is_behind(prefill)
        is_borrowing = is_behind or any(each.borrowed_for for each in self._decode_pool)
        dedicated = self._dedicated_decode_worker() if is_borrowing else None
        helpers = [each for each in self._decode_pool if each is not dedicated] if is_behind else []
        if helper := self._best_prefill(helpers, generates=False):
            prefill = min(filter(None, (prefill, helper)), key=self._forecast.cost_s)
        return prefill, dedicated

    def _is_cut_off(self) -> bool:
        """Whether transfers from the chosen prefill worker have failed to every decode worker."""
        if not (self._prefill and self._prefill.role is Role.PREFILL and self._decode_pool):
            return False
        return not any(self._demand.can_transfer(self._prefill, w) for w in self._decode_pool)

    def _decode_worker_for(self, prefill: WorkerState) -> WorkerState | None:
        """The worker to decode on, which may be `prefill` itself."""
        demand, forecast, preferred = self._demand, self._forecast, (self._holder, self._dedicated)
        can_stay = demand.fits(prefill, generates=True)
        pool = [each for each in self._decode_pool if each is not prefill]
        pool = [each for each in pool if demand.can_transfer(prefill, each)]
        if prefill.role is Role.MIXED and can_stay:
            # A transfer between two mixed workers would not separate the phases.
            pool = [each for each in pool if each.role is Role.DECODE]
        return (
            next((each for each in preferred if each is prefill or each in pool), None)
            or self._timely_decode_worker(prefill, pool)
            or self._borrowed_decode_worker(prefill)
            or (prefill if can_stay and forecast.meets_itl(prefill) else None)
            # No worker can meet the ITL target, so take the one with the shortest step.
            or self._best([*pool, prefill], forecast.step_s, generates=True)
        )

    def _borrowed_decode_worker(self, prefill: WorkerState) -> WorkerState | None:
        """A prefill worker that already decodes, so that no further one is slowed by decodes."""
        if prefill.load.num_decodes and self._forecast.meets_itl(prefill):
            return None
        others = [each for each in self._prefill_pool if each.borrowed_for and each is not prefill]
        others = [each for each in others if self._demand.can_transfer(prefill, each)]
        return next(filter(self._meets_slo, sorted(others, key=_num_decodes, reverse=True)), None)

    def _best_prefill(self, pool: Sequence[WorkerState], generates: bool) -> WorkerState | None:
        forecast, cached = self._forecast, self._forecast.cached
        if (best := self._best(pool, forecast.cost_s, generates)) is None:
            return None
        # Prefer a worker whose cache saves half of the remaining work, unless it is behind.
        enough_tokens = (cached.get(best, 0) + self._demand.num_prefill_tokens) / 2
        savers = [each for each in pool if cached.get(each, 0) >= enough_tokens]
        in_time = [each for each in savers if not forecast.is_behind(each)]
        return self._best(in_time, forecast.cost_s, generates) or best

    def _dedicated_decode_worker(self) -> WorkerState | None:
        """The fullest decode worker with room, if packing decodes there is a net gain."""
        decoders = [each for each in self._decode_pool if each.role is Role.DECODE]
        decoders.sort(key=_num_decodes, reverse=True)
        dedicated = next(filter(self._meets_slo, decoders), None)
        if not (self._prefill_pool and dedicated):
            return None
        # The share of its time that a worker loses to shorter steps once it has any decode.
        model, limits = dedicated.cost_model, dedicated.limits
        loss = model.step_s * model.tail_factor * (1 / limits.itl_s - 1 / limits.prefill_step_s)
        freed = len(self._cluster.workers) - 1
        return dedicated if loss * freed > 1 / dedicated.prefill_slowdown else None

    def _timely_decode_worker(
        self, prefill: WorkerState, pool: list[WorkerState]
    ) -> WorkerState | None:
        """The best worker that meets the ITL target and will have finished its own prefills."""
        ttft_s = self._forecast.ttft_s(prefill)
        pool = [each for each in pool if each.backlog_s <= ttft_s]
        best = self._best(pool, self._forecast.reply_s, generates=True)
        # An idle pair always splits, which also keeps the transfer time measured.
        if best and (self._meets_slo(best) or not (best.load.sequences or prefill.load.sequences)):
            return best
        return next(filter(self._meets_slo, pool), None)

    def _meets_slo(self, decode: WorkerState) -> bool:
        forecast, fits = self._forecast, self._demand.fits(decode, generates=True)
        return fits and forecast.meets_itl(decode) and not forecast.is_transfer_too_slow(decode)

    def _history_holder(self) -> WorkerState | None:
        """The decode worker that has the conversation's earlier turns cached, and has room."""
        forecast, short_hashes = self._forecast, self._demand.short_hashes
        if not (tokens := max(forecast.cached.values(), default=0)):
            return None
        # A prefix that many prompts branch from counts as a system prompt, so it does not pin
        # them to one decode worker.
        blocks = tokens // BLOCK_TOKENS
        branch_count = self._cluster.prefix_branch_counts.get(short_hashes[blocks - 1], 0)
        if branch_count and tokens <= self._max_cached_in_prefill_pool():
            return None
        if branch_count >= _SYSTEM_PROMPT_BRANCHES and blocks < len(short_hashes):
            return None  # Let the prefill pool cache it too.
        holders = [each for each in self._decode_pool if forecast.cached.get(each) == tokens]
        return self._best(list(filter(forecast.meets_itl, holders)), forecast.cost_s, True)

    def _continues_history(self, holder: WorkerState, instead_of: WorkerState) -> bool:
        saves_work = self._forecast.cached[holder] > self._max_cached_in_prefill_pool(but=holder)
        return saves_work and self._forecast.is_new_part_small(holder, instead_of)

    def _max_cached_in_prefill_pool(self, but: WorkerState | None = None) -> int:
        others = (each for each in self._prefill_pool if each is not but)
        return max((self._forecast.cached.get(each, 0) for each in others), default=0)

    def _best(
        self, pool: Sequence[WorkerState], cost_s: Callable[[WorkerState], float], generates: bool
    ) -> WorkerState | None:
        """The cheapest worker with room. Near-ties go to the one with the least cache turnover."""
        costs_s = dict(zip(pool, map(cost_s, pool), strict=True))
        while costs_s:
            limit_s = min(costs_s.values()) * _TIE_RATIO
            close = [worker for worker, time_s in costs_s.items() if time_s <= limit_s]
            close.sort(key=_turnover if self._demand.short_hashes else costs_s.__getitem__)
            for worker in close:
                if self._demand.fits(worker, generates):
                    return worker
            costs_s = {each: costs_s[each] for each in self._demand.fitting(costs_s, generates)}
        return None

    def _placed(self, prefill: WorkerState, decode: WorkerState) -> Placement:
        cached = self._forecast.cached
        # Mark one copy of the KV as redundant. Keeping both would halve the cluster's cache.
        redundant = min(prefill, decode, key=lambda w: (cached.get(w, 0), -w.cache_turnover))
        if self._forecast.reply_tokens > self._demand.num_prefill_tokens * _SMALL_REPLY_SHARE:
            redundant = prefill  # Only the decode worker will have the reply.
        reason = reason_for(self._cluster, prefill, decode)
        return Placement(prefill, decode, reason, None if prefill is decode else redundant)


def _num_decodes(worker: WorkerState) -> int:
    return worker.load.num_decodes


def _turnover(worker: WorkerState) -> float:
    return worker.cache_turnover
