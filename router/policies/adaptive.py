"""Splits while that meets the objective, and shares a phase out when it would not.

Workers are ranked by seconds, predicted from their measured pace, link and cache.
"""

from collections.abc import Callable
from operator import attrgetter

from phasesplit.core.pace import StepRules
from router.ledger import Ledger, Objective, Role, WorkerLoad
from router.placement import Demand, Placement, Reason

BEHIND_AT_TTFT_SHARE = 1 / 4
"""Help starts well before a miss, since shorter prompts will still come and pass this one."""
_PROMPT_STEP_TTFT_SHARE = 1 / 8
_TOO_CLOSE_TO_TELL = 1.2

Seconds = dict[WorkerLoad, float]
_turnover: Callable[[WorkerLoad], float] = attrgetter("cache_turnover")


def step_rules(objective: Objective) -> StepRules:
    # A short prompt must wait for the step that is running.
    prompt_step_s = max(objective.token_gap_s, objective.ttft_s * _PROMPT_STEP_TTFT_SHARE)
    return StepRules(objective.token_gap_s, prompt_step_s)


def place(ledger: Ledger, demand: Demand) -> Placement | None:
    forecast = _Forecast(ledger, demand)
    prefill = forecast.best_prefill(ledger.prefill_pool, generates=False)
    holder = forecast.history_holder()
    if holder and prefill and forecast.is_worth_continuing(holder, instead_of=prefill):
        return Placement(holder, holder, Reason.HISTORY)
    if prefill is None or forecast.is_behind(prefill):
        helper = forecast.best_prefill(ledger.decode_pool, generates=True)
        if helper and (prefill is None or forecast.cost_s(helper) < forecast.cost_s(prefill)):
            return _on_one(ledger, helper)
    if prefill and demand.wants_one_token:
        return Placement(prefill, prefill, Reason.ONE_TOKEN)
    if prefill and (placement := _after_prefill(ledger, demand, forecast, prefill, holder)):
        return placement
    alone = forecast.best_prefill(ledger.serving, generates=True)
    return _on_one(ledger, alone) if alone else None


def _after_prefill(
    ledger: Ledger,
    demand: Demand,
    forecast: "_Forecast",
    prefill: WorkerLoad,
    holder: WorkerLoad | None,
) -> Placement | None:
    can_stay = demand.fits(prefill, generates=True)
    decoders = [worker for worker in ledger.decode_pool if demand.can_move(prefill, worker)]
    decode = forecast.best_decode(decoders, prefill, holder)
    if decode is None and ledger.decode_pool and not decoders:
        alone = forecast.best_prefill(ledger.decode_pool, generates=True)
        return Placement(alone, alone, Reason.NO_LINK) if alone else None
    if decode is None:
        return _on_one(ledger, prefill) if can_stay else None
    # Moving KV from one mixed worker to another would keep no phase apart from the other.
    is_mixed = prefill.role is decode.role is Role.MIXED
    if can_stay and (is_mixed or forecast.is_better_left(prefill, than_moved_to=decode)):
        return _on_one(ledger, prefill)
    return Placement(prefill, decode, Reason.SPLIT, forecast.spare_copy_on(prefill, decode))


def _on_one(ledger: Ledger, worker: WorkerLoad) -> Placement:
    if worker.role is Role.MIXED:
        reason = Reason.MIXED
    elif worker.role is Role.DECODE:
        reason = Reason.PREFILL_BEHIND if ledger.prefill_pool else Reason.POOL_EMPTY
    else:
        reason = Reason.DECODE_BEHIND if ledger.decode_pool else Reason.POOL_EMPTY
    return Placement(worker, worker, reason)


class _Forecast:
    """What one request would meet on each worker."""

    def __init__(self, ledger: Ledger, demand: Demand) -> None:
        self._demand = demand
        self._objective = ledger.objective
        self._cached = ledger.cached_tokens(demand.tags)
        self._reply_tokens = min(ledger.reply_tokens, demand.total_tokens - demand.known_tokens)

    def work_s(self, worker: WorkerLoad) -> float:
        return worker.pace.prompt_s(self._cached.get(worker, 0), self._demand.known_tokens)

    def ttft_s(self, worker: WorkerLoad) -> float:
        return (worker.load.prompt_s + self.work_s(worker)) * worker.prompt_stretch

    def cost_s(self, worker: WorkerLoad) -> float:
        """Its own wait, plus the wait that its work adds to whatever comes next."""
        return (worker.load.prompt_s + 2 * self.work_s(worker)) * worker.prompt_stretch

    def step_s(self, worker: WorkerLoad) -> float:
        pace = worker.pace
        return worker.decode_s + pace.stream_s + pace.stream_token_s * self._demand.known_tokens

    def transfer_s(self, worker: WorkerLoad) -> float:
        return (self._demand.known_tokens - self._cached.get(worker, 0)) * worker.link_token_s

    def keeps_pace(self, worker: WorkerLoad) -> bool:
        return self.step_s(worker) * worker.pace.jitter <= self._objective.token_gap_s

    def is_behind(self, prefill: WorkerLoad) -> bool:
        is_busy = prefill.load.prompts or prefill.load.streams
        return (
            bool(is_busy) and self.ttft_s(prefill) > self._objective.ttft_s * BEHIND_AT_TTFT_SHARE
        )

    def best_prefill(self, pool: list[WorkerLoad], generates: bool) -> WorkerLoad | None:
        best = self._best({worker: self.cost_s(worker) for worker in pool}, generates)
        if best is None:
            return None
        # A wait within the objective is worth it where the cache saves most of the work.
        enough_tokens = (self._cached.get(best, 0) + self._demand.known_tokens) / 2
        savers = [worker for worker in pool if self._cached.get(worker, 0) >= enough_tokens]
        costs_s = {worker: self.cost_s(worker) for worker in savers if not self.is_behind(worker)}
        return self._best(costs_s, generates) or best

    def best_decode(
        self, pool: list[WorkerLoad], prefill: WorkerLoad, holder: WorkerLoad | None
    ) -> WorkerLoad | None:
        if holder and holder in pool:
            return holder
        ttft_s, gap_s = self.ttft_s(prefill), self._objective.token_gap_s
        replies_s = {}
        for worker in pool:
            # While it has prompts, its steps are filled up to the objective.
            mixing_s = worker.load.prompt_s * worker.prompt_stretch - ttft_s
            step_s = self.step_s(worker)
            replies_s[worker] = self.transfer_s(worker) + self._reply_tokens * step_s
            if mixing_s > 0 and step_s < gap_s:
                replies_s[worker] += min(mixing_s / gap_s, self._reply_tokens) * (gap_s - step_s)
        return self._best(replies_s, generates=True)

    def history_holder(self) -> WorkerLoad | None:
        """The worker that generated the turn before. A system prompt is on others too."""
        cached = self._cached
        most = max(cached.values(), default=0)
        best = [worker for worker, tokens in cached.items() if tokens == most]
        holders = [worker for worker in best if worker.role is not Role.PREFILL]
        # If the reply filled no block, the worker that prefilled the turn has as much.
        is_sole = len(best) == 1 or (len(holders) == 1 and not holders[0].load.streams)
        if not holders or not is_sole or (holder := holders[0]).draining:
            return None
        return holder if self._demand.fits(holder, True) and self.keeps_pace(holder) else None

    def is_worth_continuing(self, holder: WorkerLoad, instead_of: WorkerLoad) -> bool:
        """Whether the new part is small: one step, or less than the history would cost again."""
        saved_tokens = self._cached[holder] - self._cached.get(instead_of, 0)
        if holder is not instead_of and not saved_tokens:
            return False
        room_s = holder.pace.prompt_room_s(self._objective.token_gap_s, holder.decode_s)
        is_small = self.work_s(holder) <= max(room_s, self.work_s(instead_of) / 2)
        in_time_s = max(self._objective.ttft_s, self.ttft_s(instead_of))
        return is_small and self.ttft_s(holder) <= in_time_s

    def is_better_left(self, prefill: WorkerLoad, than_moved_to: WorkerLoad) -> bool:
        decode = than_moved_to
        if not decode.load.sequences and not prefill.load.sequences:
            return False  # An idle pair always splits, which also keeps its link measured.
        if not self.keeps_pace(decode):
            return self.step_s(prefill) < self.step_s(decode)
        # The second token waits for the KV, for the step that is running, and for its own.
        is_mixing = decode.load.prompt_s * decode.prompt_stretch > self.ttft_s(prefill)
        first_gap_s = self.transfer_s(decode) + 2 * self.step_s(decode)
        is_late = is_mixing or first_gap_s > self._objective.token_gap_s
        return is_late and self.keeps_pace(prefill)

    def spare_copy_on(self, prefill: WorkerLoad, decode: WorkerLoad) -> WorkerLoad:
        """Two lasting copies of every prompt would halve the cluster's cache."""
        return min(prefill, decode, key=lambda w: (self._cached.get(w, 0), -w.cache_turnover))

    def _best(self, seconds: Seconds, generates: bool) -> WorkerLoad | None:
        """Of those too close to the best to tell apart, the one whose cache has changed least."""
        while seconds:
            limit_s = min(seconds.values()) * _TOO_CLOSE_TO_TELL
            close = [worker for worker, time_s in seconds.items() if time_s <= limit_s]
            close.sort(key=_turnover if self._demand.tags else seconds.__getitem__)
            for worker in close:
                if self._demand.fits(worker, generates):
                    return worker
            seconds = {
                worker: time_s
                for worker, time_s in seconds.items()
                if time_s > limit_s and self._demand.fits(worker, generates)
            }
        return None
