"""Splits while that meets the objective, and shares a phase out when it would not.

A worker with even one stream must cut its steps short, and prefills more slowly. So while prefill
is behind, streams are gathered on few workers, and the others are left free for prompts.
"""

from collections.abc import Callable, Sequence

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.step_cost import StepLimits
from router.scheduling.cluster_state import ClusterState, Role, Slo, WorkerState
from router.scheduling.placement import Demand, Placement, Reason, reason_for
from router.scheduling.policies.forecast import Forecast

_PREFILL_STEP_TTFT_SHARE = 1 / 8
_TIE_RATIO = 1.2
_SMALL_REPLY_SHARE = 1 / 8
_SYSTEM_PROMPT_BRANCHES = 8


def step_limits(slo: Slo) -> StepLimits:
    # A short prompt must wait for the step that is running.
    prefill_step_s = max(slo.itl_s, slo.ttft_s * _PREFILL_STEP_TTFT_SHARE)
    return StepLimits(slo.itl_s, prefill_step_s)


def place(cluster: ClusterState, demand: Demand) -> Placement | None:
    return _Decision(cluster, demand).place()


class _Decision:
    def __init__(self, cluster: ClusterState, demand: Demand) -> None:
        self._cluster, self._demand = cluster, demand
        self._prefill_pool, self._decode_pool = cluster.prefill_pool, cluster.decode_pool
        self._forecast = Forecast(cluster, demand, self._prefill_pool)

    def place(self) -> Placement | None:
        forecast, holder = self._forecast, self._history_holder()
        prefill = self._best_prefill(self._prefill_pool, generates=False)
        if holder and (prefill is None or self._continues_history(holder, instead_of=prefill)):
            return Placement(holder, holder, Reason.HISTORY)
        is_behind = prefill is None or forecast.is_behind(prefill)
        is_helping = is_behind or any(each.borrowed_for for each in self._decode_pool)
        dedicated = self._dedicated_decoder() if is_helping else None
        helpers = [each for each in self._decode_pool if each is not dedicated] if is_behind else []
        if helper := self._best_prefill(helpers, generates=False):
            prefill = min(filter(None, (prefill, helper)), key=forecast.cost_s)
        if prefill and self._demand.wants_one_token:
            if prefill.role is not Role.DECODE:
                return Placement(prefill, prefill, Reason.ONE_TOKEN)
            return self._placed(prefill, prefill)
        if prefill and self._is_cut_off(prefill):
            alone = self._best_prefill(self._decode_pool, generates=True)
            return Placement(alone, alone, Reason.NO_LINK) if alone else None
        if prefill and (decode := self._decoder_for(prefill, wanted=(holder, dedicated))):
            return self._placed(prefill, decode)
        alone = self._best_prefill(self._cluster.serving, generates=True)
        return self._placed(alone, alone) if alone else None

    def _is_cut_off(self, prefill: WorkerState) -> bool:
        has_link = any(self._demand.can_transfer(prefill, each) for each in self._decode_pool)
        return prefill.role is Role.PREFILL and bool(self._decode_pool) and not has_link

    def _decoder_for(
        self, prefill: WorkerState, wanted: Sequence[WorkerState | None]
    ) -> WorkerState | None:
        demand, forecast = self._demand, self._forecast
        can_stay = demand.fits(prefill, generates=True)
        pool = [each for each in self._decode_pool if each is not prefill]
        pool = [each for each in pool if demand.can_transfer(prefill, each)]
        if prefill.role is Role.MIXED and can_stay:
            # Moving KV from one mixed worker to another would keep no phase apart from the other.
            pool = [each for each in pool if each.role is Role.DECODE]
        return (
            next((each for each in wanted if each is prefill or each in pool), None)
            or self._decoder_within_slo(prefill, pool)
            or self._borrowed_decoder(prefill)
            or (prefill if can_stay and forecast.meets_itl(prefill) else None)
            # The objective is out of reach everywhere, so the shortest step will have to do.
            or self._best([*pool, prefill], forecast.step_s, generates=True)
        )

    def _borrowed_decoder(self, prefill: WorkerState) -> WorkerState | None:
        """Rather than slow one more prefill worker with streams, join one that has some."""
        if prefill.load.num_decodes and self._forecast.meets_itl(prefill):
            return None
        others = [each for each in self._prefill_pool if each.borrowed_for and each is not prefill]
        others = [each for each in others if self._demand.can_transfer(prefill, each)]
        return next(filter(self._meets_slo, sorted(others, key=_num_decodes, reverse=True)), None)

    def _best_prefill(self, pool: Sequence[WorkerState], generates: bool) -> WorkerState | None:
        forecast, cached = self._forecast, self._forecast.cached
        if (best := self._best(pool, forecast.cost_s, generates)) is None:
            return None
        # A wait within the objective is worth it where the cache saves most of the work.
        enough_tokens = (cached.get(best, 0) + self._demand.num_prefill_tokens) / 2
        savers = [each for each in pool if cached.get(each, 0) >= enough_tokens]
        in_time = [each for each in savers if not forecast.is_behind(each)]
        return self._best(in_time, forecast.cost_s, generates) or best

    def _dedicated_decoder(self) -> WorkerState | None:
        """The fullest decode worker that has room, if sparing it prompts frees enough others."""
        decoders = [each for each in self._decode_pool if each.role is Role.DECODE]
        decoders.sort(key=_num_decodes, reverse=True)
        if not self._prefill_pool or not (
            dedicated := next(filter(self._meets_slo, decoders), None)
        ):
            return None
        # The share of its time that a worker loses by having streams at all.
        cost_model, limits = dedicated.cost_model, dedicated.limits
        loss = (
            cost_model.step_s
            * cost_model.tail_factor
            * (1 / limits.itl_s - 1 / limits.prefill_step_s)
        )
        freed = len(self._cluster.workers) - 1
        return dedicated if loss * freed > 1 / dedicated.prefill_slowdown else None

    def _decoder_within_slo(
        self, prefill: WorkerState, pool: list[WorkerState]
    ) -> WorkerState | None:
        """One that will keep the gap from the second token on, with no prompts in the way."""
        ttft_s = self._forecast.ttft_s(prefill)
        pool = [each for each in pool if each.backlog_s <= ttft_s]
        best = self._best(pool, self._forecast.reply_s, generates=True)
        # An idle pair always splits, which also keeps its link measured.
        if best and (self._meets_slo(best) or not (best.load.sequences or prefill.load.sequences)):
            return best
        return next(filter(self._meets_slo, pool), None)

    def _meets_slo(self, decode: WorkerState) -> bool:
        forecast, fits = self._forecast, self._demand.fits(decode, generates=True)
        return fits and forecast.meets_itl(decode) and not forecast.is_link_too_slow(decode)

    def _history_holder(self) -> WorkerState | None:
        """The decode worker that has the turn before, and can take this one."""
        forecast, short_hashes = self._forecast, self._demand.short_hashes
        if not (tokens := max(forecast.cached.values(), default=0)):
            return None
        # A history is continued once or twice. Where prompts keep parting, it is a system prompt.
        blocks = tokens // BLOCK_TOKENS
        branch_count = self._cluster.prefix_branch_counts.get(short_hashes[blocks - 1], 0)
        if branch_count and tokens <= self._max_cached_in_prefill_pool():
            return None
        if branch_count >= _SYSTEM_PROMPT_BRANCHES and blocks < len(short_hashes):
            return None  # The prefill pool must learn it, or one worker would get every request.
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
        """Of those too close to the best to tell apart, the one whose cache has changed least."""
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
        # Two lasting copies of every prompt would halve the cluster's cache.
        redundant = min(
            prefill, decode, key=lambda each: (cached.get(each, 0), -each.cache_turnover)
        )
        if self._forecast.reply_tokens > self._demand.num_prefill_tokens * _SMALL_REPLY_SHARE:
            redundant = prefill  # Only the decode worker will have the reply.
        reason = reason_for(self._cluster, prefill, decode)
        return Placement(prefill, decode, reason, None if prefill is decode else redundant)


def _num_decodes(worker: WorkerState) -> int:
    return worker.load.num_decodes


def _turnover(worker: WorkerState) -> float:
    return worker.cache_turnover
