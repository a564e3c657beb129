"""Searches for the best layout of workers, using few trials.

Trials run in parallel, but the result never depends on which one finishes first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from statistics import fmean

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.goodput import first_where
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.trial import Layout, Scenario, Trial
from router.scheduling.policies import PolicyName

MAX_MACHINES = 2000
RATE_STEP = 1.03
"""The ratio between neighbouring rates in the goodput search."""
_RATE_RANGE, _SIZE_RANGE = 1000, 8
"""The search covers rates and cluster sizes up to these factors from its first estimate."""
_FIRST_SPLITS = (0.25, 0.5, 0.75)
"""Splits to try in the first round, as fractions of the largest pool size."""
_SPLIT_PRECISION = 0.02
_LINK_GAIN = 1.1
"""The link counts as the bottleneck if instant KV transfer is better by this factor."""
_TYPICAL_BATCH, _UTILIZATION = 16, 0.7
"""The decode batch size and the utilization that first estimates assume."""

Simulate = Callable[[Layout, float], Trial]


@dataclass(frozen=True)
class Candidate:
    """A layout, and how well it did."""

    layout: Layout
    trial: Trial
    """The trial at its goodput or, if it never met the SLO, the nearest miss."""
    miss: Trial | None
    """The trial that missed the SLO with slightly more load or one machine fewer, if any."""
    price_per_hour: float

    @property
    def rate(self) -> float:
        return self.trial.rate if self.trial.met else 0


@dataclass(frozen=True)
class SearchResult:
    best: Candidate
    """The best prefill/decode split."""
    unsplit: Candidate
    """The best layout of mixed workers, with chunked prefill."""
    unchunked: Candidate
    """The same without chunked prefill."""
    splits: list[Candidate]
    is_link_the_limit: bool


class Search:
    def __init__(
        self,
        scenario: Scenario,
        simulate: Simulate,
        on_candidate: Callable[[Candidate], None],
        unsplit_pools: Sequence[int] = (0,),
    ) -> None:
        """Unsplit serving is simulated on the hardware of each of `unsplit_pools`."""
        self._scenario, self._simulate, self._on_candidate = scenario, simulate, on_candidate
        self._prices = [each.price_per_hour for each in scenario.hardware]
        self._unsplit_pools = unsplit_pools
        self._work_s = [_work_s(scenario, each) for each in scenario.hardware]

    def with_machines(self, machines: int) -> SearchResult:
        """Find the split of this many machines that has the highest goodput."""
        return self._best_within(machines, (1, 1))

    def with_budget(self, per_hour: float) -> SearchResult:
        """Find the cluster within this hourly cost that has the highest goodput."""
        if per_hour < sum(self._prices):
            raise InvalidRequest(
                f"--budget is {per_hour:g}, and one machine for each pool costs "
                f"{sum(self._prices):g} per hour."
            )
        if (count := int(per_hour / min(self._prices))) > MAX_MACHINES:
            raise InvalidRequest(
                f"--budget buys {count:,} machines. The limit is {MAX_MACHINES:,}."
            )
        return self._best_within(per_hour, (self._prices[0], self._prices[1]))

    def _best_within(self, total: float, costs: tuple[float, float]) -> SearchResult:
        total *= 1 + 1e-9  # Allow for rounding, so that 0.3 buys three machines at 0.1.

        def goodput_of(prefill: int, near: Candidate | None, instant: bool = False) -> Candidate:
            decode = max(1, int((total - prefill * costs[0]) / costs[1]))
            guess = near.rate if near else None
            if guess and near and self._scenario.policy is not PolicyName.ADAPTIVE:
                guess *= min(1, prefill / near.layout.prefill)
            return self._goodput(Layout(prefill, decode, instant_link=instant), guess)

        def unsplit(pool: int, chunked: bool) -> Candidate:
            return self._goodput(Layout(0, 0, int(total / costs[pool]), pool, chunked), None)

        prefill_s, decode_s = self._work_s[0][0], self._work_s[1][1]
        balanced = total * prefill_s / (prefill_s * costs[0] + decode_s * costs[1])
        most = max(1, int((total - costs[1]) / costs[0]))
        return self._answer(goodput_of, most, balanced, unsplit, lambda each: each.rate)

    def for_rate(self, rate: float) -> SearchResult:
        """Find the cheapest cluster that meets the SLO at this rate."""
        prefill, decode = (rate * self._work_s[pool][pool] / _UTILIZATION for pool in (0, 1))
        if prefill + decode > MAX_MACHINES:
            raise InvalidRequest(
                f"--rate {rate:g} needs about {prefill + decode:,.0f} machines. "
                f"The limit is {MAX_MACHINES:,}."
            )
        most = min(MAX_MACHINES, math.ceil(_SIZE_RANGE * (1 + prefill + decode)))

        def min_prefill(decoders: int, near: Candidate | None, instant: bool = False) -> Candidate:
            guess = near.layout.prefill if near and near.rate else prefill
            layout_of = partial(Layout, decode=decoders, instant_link=instant)
            return self._min_machines(layout_of, rate, guess, most)

        def unsplit(pool: int, chunked: bool) -> Candidate:
            layout_of = partial(Layout, 0, 0, mixed_pool=pool, chunked=chunked)
            return self._min_machines(layout_of, rate, prefill + decode, most)

        def score(candidate: Candidate) -> float:
            return candidate.rate / candidate.price_per_hour

        return self._answer(min_prefill, math.ceil(prefill + 3 * decode), decode, unsplit, score)

    def _answer(
        self,
        split: Callable[..., Candidate],
        most: int,
        guess: float,
        unsplit: Callable[[int, bool], Candidate],
        score: Callable[[Candidate], float],
    ) -> SearchResult:
        """Find the pool size from 1 to `most` for which `split` has the best `score`.

        It tries `guess` and a spread of sizes, then bisects on both sides of the best so far,
        assuming a single peak. The unsplit baselines run at the same time.
        """

        def rank(candidate: Candidate) -> tuple[float, ...]:
            price = candidate.price_per_hour if candidate.rate else 0
            return score(candidate), -price, -candidate.trial.limiting_check.ratio

        first = min(max(round(guess), 1), most)
        baselines = [(pool, chunked) for chunked in (True, False) for pool in self._unsplit_pools]
        with ThreadPool(len(baselines) + len(_FIRST_SPLITS) + 2) as threads:
            unsplits = threads.starmap_async(unsplit, baselines, 1)
            found = {(peak := first): split(first, None)}
            wanted = {1 + round(share * (most - 1)) for share in _FIRST_SPLITS} - {first}
            while wanted or (wanted := _midpoints(peak, sorted(found), most)):
                order, wanted = sorted(wanted), set()
                candidates = threads.map(partial(split, near=found[peak]), order, 1)
                found |= zip(order, candidates, strict=True)
                peak = max(sorted(found), key=lambda index: rank(found[index]))
            unlimited = best = found[peak]
            if self._waits_for_link(best):  # Otherwise any gain would be noise.
                unlimited = split(peak, best, instant=True)
            others = unsplits.get()
        return SearchResult(
            best,
            max((each for each in others if each.layout.chunked), key=rank),
            max((each for each in others if not each.layout.chunked), key=rank),
            [found[index] for index in sorted(found)],
            score(unlimited) > score(best) * _LINK_GAIN,
        )

    def _waits_for_link(self, candidate: Candidate) -> bool:
        step_s = self._scenario.hardware[1].step_times.decode_s(1, 0)
        return (candidate.miss or candidate.trial).mean_link_wait_s > step_s * (_LINK_GAIN - 1)

    def _goodput(self, layout: Layout, guess: float | None) -> Candidate:
        machines = sum(layout[:3])
        estimate = _UTILIZATION * machines / sum(self._work_s[layout.mixed_pool])
        # All layouts use one grid of rates, so that they are compared on identical arrivals.
        lowest, first, highest = (
            round(math.log(rate, RATE_STEP))
            for rate in (estimate / _RATE_RANGE, guess or estimate, estimate * _RATE_RANGE)
        )
        trials: dict[int, Trial] = {}

        def misses(index: int) -> bool:
            trials[index] = self._simulate(layout, float(f"{RATE_STEP**index:.4g}"))
            return not trials[index].met

        edge = first_where(misses, range(lowest, highest + 1), first)
        return self._candidate(layout, trials[max(edge - 1, lowest)], trials.get(edge))

    def _min_machines(
        self, layout_of: Callable[[int], Layout], rate: float, guess: float, most: int
    ) -> Candidate:
        trials: dict[int, Trial] = {}

        def meets(count: int) -> bool:
            trials[count] = self._simulate(layout_of(count), rate)
            return trials[count].met

        count = min(first_where(meets, range(1, most + 1), round(guess)), most)
        return self._candidate(layout_of(count), trials[count], trials.get(count - 1))

    def _candidate(self, layout: Layout, trial: Trial, miss: Trial | None) -> Candidate:
        candidate = Candidate(layout, trial, miss, self._scenario.price_per_hour(layout))
        self._on_candidate(candidate)
        return candidate


def _work_s(scenario: Scenario, hardware: Hardware) -> tuple[float, float]:
    """Estimate the machine time of an average request: (in prefill, in decode)."""
    model, items = hardware.step_times, scenario.workload.items
    items = items[:: 1 + len(items) // 1000]
    prefill_s = (model.prefill_s(each.prompt_tokens, hardware.step_tokens) for each in items)
    batch_s = (i.output_tokens * model.decode_s(_TYPICAL_BATCH, i.prompt_tokens) for i in items)
    return fmean(prefill_s), fmean(batch_s) / _TYPICAL_BATCH


def _midpoints(peak: int, tried: list[int], most: int) -> set[int]:
    """Return the sizes halfway from the best so far to each neighbour that is not yet close."""
    bounds = [0, *tried, most + 1]
    place, close = bounds.index(peak), max(1, most * _SPLIT_PRECISION)
    neighbours = (bounds[place - 1], bounds[place + 1])
    return {(peak + other) // 2 for other in neighbours if abs(peak - other) >= 2 * close}
