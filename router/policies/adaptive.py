"""Splits while that meets the objective, and shares a phase out when it would not.

A worker with even one stream must cut its steps short, and prefills more slowly. So while prefill
is behind, streams are gathered on few workers, and the others are left free for prompts.
"""

from collections.abc import Callable, Sequence

from phasesplit.core.pace import StepRules
from router.ledger import Ledger, Objective, Role, WorkerLoad
from router.placement import Demand, Placement, Reason, reason_for
from router.policies.forecast import Forecast

_PROMPT_STEP_TTFT_SHARE = 1 / 8
_TOO_CLOSE_TO_TELL = 1.2


def step_rules(objective: Objective) -> StepRules:
    # A short prompt must wait for the step that is running.
    prompt_step_s = max(objective.token_gap_s, objective.ttft_s * _PROMPT_STEP_TTFT_SHARE)
    return StepRules(objective.token_gap_s, prompt_step_s)


def place(ledger: Ledger, demand: Demand) -> Placement | None:
    return _Choice(ledger, demand).place()


class _Choice:
    def __init__(self, ledger: Ledger, demand: Demand) -> None:
        self._ledger, self._demand = ledger, demand
        self._prefillers, self._decoders = ledger.prefill_pool, ledger.decode_pool
        self._forecast = Forecast(ledger, demand, self._prefillers)
        self._kept: WorkerLoad | None = None

    def place(self) -> Placement | None:
        forecast, holder = self._forecast, self._history_holder()
        prefill = self._best_prefill(self._prefillers, generates=False)
        if holder and prefill and self._continues_history(holder, instead_of=prefill):
            return Placement(holder, holder, Reason.HISTORY)
        is_behind = prefill is None or forecast.is_behind(prefill)
        if is_behind or any(each.borrowed_for for each in self._decoders):
            self._kept = self._keep_for_streams()
        helpers = [each for each in self._decoders if each is not self._kept] if is_behind else []
        if helper := self._best_prefill(helpers, generates=False):
            prefill = min(filter(None, (prefill, helper)), key=forecast.cost_s)
        if prefill and self._demand.wants_one_token and prefill.role is not Role.DECODE:
            return Placement(prefill, prefill, Reason.ONE_TOKEN)
        if prefill and (placement := self._after_prefill(prefill, holder)):
            return placement
        alone = self._best_prefill(self._ledger.serving, generates=True)
        return self._placed(alone, alone) if alone else None

    def _after_prefill(self, prefill: WorkerLoad, holder: WorkerLoad | None) -> Placement | None:
        demand, forecast = self._demand, self._forecast
        others = [each for each in self._decoders if each is not prefill]
        reachable = [each for each in others if demand.can_move(prefill, each)]
        if others and not reachable and prefill.role is Role.PREFILL:
            alone = self._best_prefill(others, generates=True)
            return Placement(alone, alone, Reason.NO_LINK) if alone else None
        can_stay = demand.fits(prefill, generates=True)
        if prefill.role is Role.MIXED:
            # Moving KV from one mixed worker to another would keep no phase apart from the other.
            reachable = [each for each in reachable if each.role is Role.DECODE or not can_stay]
        if can_stay and demand.wants_one_token:
            return self._placed(prefill, prefill)
        if holder in reachable:
            return self._placed(prefill, holder)
        if decode := self._steady_decoder(prefill, reachable):
            return self._placed(prefill, decode)
        if not (prefill.load.streams and forecast.keeps_pace(prefill)):
            borrowed = [
                each for each in self._prefillers if each.borrowed_for and each is not prefill
            ]
            for decode in sorted(borrowed, key=_streams, reverse=True):
                if demand.can_move(prefill, decode) and self._is_steady(decode):
                    return self._placed(prefill, decode)
        if can_stay and forecast.keeps_pace(prefill):
            return self._placed(prefill, prefill)
        # The objective is out of reach everywhere, so the shortest step will have to do.
        decode = self._best([*reachable, prefill], forecast.step_s, generates=True)
        return self._placed(prefill, decode) if decode else None

    def _best_prefill(self, pool: Sequence[WorkerLoad], generates: bool) -> WorkerLoad | None:
        forecast, cached = self._forecast, self._forecast.cached
        if (best := self._best(pool, forecast.cost_s, generates)) is None:
            return None
        # A wait within the objective is worth it where the cache saves most of the work.
        enough_tokens = (cached.get(best, 0) + self._demand.known_tokens) / 2
        savers = [each for each in pool if cached.get(each, 0) >= enough_tokens]
        in_time = [each for each in savers if not forecast.is_behind(each)]
        return self._best(in_time, forecast.cost_s, generates) or best

    def _keep_for_streams(self) -> WorkerLoad | None:
        """The fullest decode worker that has room, if sparing it prompts frees enough others."""
        decoders = [each for each in self._decoders if each.role is Role.DECODE]
        decoders.sort(key=_streams, reverse=True)
        if not self._prefillers or not (kept := next(filter(self._is_steady, decoders), None)):
            return None
        # The share of its time that a worker loses by having streams at all.
        pace, rules = kept.pace, kept.rules
        loss = pace.step_s * pace.jitter * (1 / rules.token_gap_s - 1 / rules.prompt_step_s)
        freed = len(self._ledger.workers) - 1
        return kept if loss * freed > 1 / kept.prompt_stretch else None

    def _steady_decoder(self, prefill: WorkerLoad, pool: list[WorkerLoad]) -> WorkerLoad | None:
        """One that will keep the gap from the second token on, with no prompts in the way."""
        if self._kept in pool:
            return self._kept
        ttft_s = self._forecast.ttft_s(prefill)
        pool = [each for each in pool if each.backlog_s <= ttft_s]
        best = self._best(pool, self._forecast.reply_s, generates=True)
        # An idle pair always splits, which also keeps its link measured.
        if best and (self._is_steady(best) or not (best.load.sequences or prefill.load.sequences)):
            return best
        return next(filter(self._is_steady, pool), None)

    def _is_steady(self, decode: WorkerLoad) -> bool:
        forecast, fits = self._forecast, self._demand.fits(decode, generates=True)
        return fits and forecast.keeps_pace(decode) and not forecast.is_link_too_slow(decode)

    def _history_holder(self) -> WorkerLoad | None:
        """The worker that generated the turn before. A system prompt is on others too."""
        cached = self._forecast.cached
        most = max(cached.values(), default=0)
        best = [worker for worker, tokens in cached.items() if tokens == most]
        holders = [worker for worker in best if worker.role is not Role.PREFILL]
        # If the reply filled no block, the worker that prefilled the turn has as much.
        is_sole = len(best) == 1 or (len(holders) == 1 and not holders[0].load.streams)
        if not holders or not is_sole or (holder := holders[0]).draining:
            return None
        can_take_it = self._demand.fits(holder, True) and self._forecast.keeps_pace(holder)
        return holder if can_take_it else None

    def _continues_history(self, holder: WorkerLoad, instead_of: WorkerLoad) -> bool:
        cached = self._forecast.cached
        saves_work = cached[holder] > cached.get(instead_of, 0)
        return saves_work and self._forecast.is_new_part_small(holder, instead_of)

    def _best(
        self, pool: Sequence[WorkerLoad], cost_s: Callable[[WorkerLoad], float], generates: bool
    ) -> WorkerLoad | None:
        """Of those too close to the best to tell apart, the one whose cache has changed least."""
        costs_s = dict(zip(pool, map(cost_s, pool), strict=True))
        while costs_s:
            limit_s = min(costs_s.values()) * _TOO_CLOSE_TO_TELL
            close = [worker for worker, time_s in costs_s.items() if time_s <= limit_s]
            close.sort(key=_turnover if self._demand.tags else costs_s.__getitem__)
            for worker in close:
                if self._demand.fits(worker, generates):
                    return worker
            costs_s = {each: costs_s[each] for each in self._demand.fitting(costs_s, generates)}
        return None

    def _placed(self, prefill: WorkerLoad, decode: WorkerLoad) -> Placement:
        cached = self._forecast.cached
        # Two lasting copies of every prompt would halve the cluster's cache.
        spare = min(prefill, decode, key=lambda each: (cached.get(each, 0), -each.cache_turnover))
        reason = reason_for(self._ledger, prefill, decode)
        return Placement(prefill, decode, reason, None if prefill is decode else spare)


def _streams(worker: WorkerLoad) -> int:
    return worker.load.streams


def _turnover(worker: WorkerLoad) -> float:
    return worker.cache_turnover
