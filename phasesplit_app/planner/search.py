"""Searches for the best layout of workers, using few trials.

Finding a layout's goodput, or its smallest size, takes several trials. Finding that it is no better
than the best so far takes one, so most layouts get only that one. Trials run in parallel, but the
result never depends on which one finishes first.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.goodput import first_where
from phasesplit_app.planner.first_guess import work_on
from phasesplit_app.planner.trial import Layout, Scenario, Trial

MAX_MACHINES = 2000
RATE_STEP = 1.03
"""The ratio between neighbouring rates in the goodput search."""
_RATE_RANGE, _SIZE_RANGE = 1000, 8
"""The search covers rates and cluster sizes up to these factors from its first guess."""
_FIRST_RATE_STRIDE = 4
_FIRST_STRIDE, _LAST_STRIDE = 1 / 8, 1 / 25
"""The distances between the splits that are compared, as shares of the largest pool size."""
_LINK_GAIN = 1.1
"""The link counts as the bottleneck if instant KV transfer is better by this factor."""
_RUNNERS_UP_BUDGET, _MACHINES_PER_UNIT = 6, 10
"""Other splits are searched in full, for the report: under this many, and fewer if large."""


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


Simulate = Callable[[Scenario, Layout, float], Trial]
OnCandidate = Callable[[Scenario, Candidate], None]


class Question(NamedTuple):
    """Exactly one of the three is set."""

    machines: int | None = None
    budget: float | None = None
    rate: float | None = None

    def guessed_rate(self, scenario: Scenario) -> float:
        """The rate that the answer will have, roughly."""
        costs = [each.price_per_hour if self.budget else 1 for each in scenario.hardware]
        prefill, decode = (work_on(scenario, each) for each in scenario.hardware)
        request_cost = prefill.prefill_s * costs[0] + decode.decode_s * costs[1]
        return self.rate or (self.budget or self.machines or 0) / request_cost

    def search(
        self,
        scenario: Scenario,
        simulate: Simulate = Scenario.run,
        on_candidate: OnCandidate = lambda scenario, candidate: None,
    ) -> "Search":
        common = (scenario, simulate, on_candidate, self.guessed_rate(scenario))
        if self.rate:
            return _LeastCost(*common)
        if not self.budget:
            return _MostGoodput(*common, self.machines or 0, (1, 1))
        prefill, decode = (each.price_per_hour for each in scenario.hardware)
        if self.budget < prefill + decode:
            raise InvalidRequest(
                f"--budget is {self.budget:g}, and one machine for each pool costs "
                f"{prefill + decode:g} per hour."
            )
        if (count := int(self.budget / min(prefill, decode))) > MAX_MACHINES:
            raise InvalidRequest(
                f"--budget buys {count:,} machines. The limit is {MAX_MACHINES:,}."
            )
        return _MostGoodput(*common, self.budget, (prefill, decode))


class Search(ABC):
    """The search on one pair of machine types. A split is identified by the size of one pool."""

    _first_size: float
    _max_size: int

    def __init__(self, scenario: Scenario, simulate: Simulate, on_candidate: OnCandidate) -> None:
        self.scenario, self._simulate, self._on_candidate = scenario, simulate, on_candidate
        self._work = [work_on(scenario, each) for each in scenario.hardware]
        self._trials: dict[tuple[Layout, float], Trial] = {}
        self._splits: dict[int, Candidate | None] = {}
        """By size: each split that was tried, or None if it only lost to the best so far."""

    def best_split(self, rival: Candidate | None = None) -> Candidate | None:
        """Return the best split, or None if none beats `rival`, which is on other machines.

        It compares the splits on both sides of the best so far, and halves their distance when
        neither is better. So it assumes a single peak.
        """
        peak = min(max(round(self._first_size), 1), self._max_size)
        best = self._splits[peak] = self._improved(self._split(peak), rival)
        stride = math.ceil(self._max_size * _FIRST_STRIDE)
        # A part of the cluster cannot tell apart splits that round to the same sizes.
        finest = max(self._max_size * _LAST_STRIDE, 1 / self.scenario.size.machine_share)
        last_stride = min(stride, round(finest))
        while stride >= last_stride:
            sizes = {max(1, peak - stride), min(peak + stride, self._max_size)}
            if best and not best.rate:  # The guess may be far off.
                sizes |= {1, self._max_size}
            found = self._try_splits(sorted(sizes - self._splits.keys()), best or rival)
            if found:
                peak = max(found, key=lambda size: self._rank(found[size]))
                best = found[peak]
            else:
                stride //= 2
        return best

    def splits(self, best: Candidate) -> list[Candidate]:
        """Return `best` with other splits to compare it with, in order of size."""
        peak = next(size for size, each in self._splits.items() if each is best)
        others = sorted(self._splits.keys() - {peak}, key=lambda size: -abs(size - peak))
        cost = 1 + sum(best.layout[:3]) / _MACHINES_PER_UNIT
        count = int(_RUNNERS_UP_BUDGET / cost) if best.rate else 0
        sizes = [size for size in others[:count] if not self._splits[size]]
        with ThreadPool(max(1, len(sizes))) as threads:
            found = threads.map(lambda size: self._reported(self._split(size), best), sizes, 1)
        self._splits |= zip(sizes, found, strict=True)
        return [each for _, each in sorted(self._splits.items()) if each]

    def best_unsplit(self, pool: int, chunked: bool, rival: Candidate | None) -> Candidate | None:
        """Return unsplit serving on one pool's machines, or None if it does not beat `rival`."""
        return self._improved(self._unsplit(pool, chunked), rival)

    def is_link_the_limit(self, best: Candidate) -> bool:
        step_s = self.scenario.hardware[1].step_times.decode_s(1, 0)
        if (best.miss or best.trial).mean_link_wait_s <= step_s * (_LINK_GAIN - 1):
            return False  # Any gain would be noise.
        return self._beats(best.layout._replace(instant_link=True), best, _LINK_GAIN)

    def best_of(self, candidates: list[Candidate]) -> Candidate:
        return max(candidates, key=self._rank)

    def _rank(self, candidate: Candidate) -> tuple[float, ...]:
        price = candidate.price_per_hour if candidate.rate else 0
        return self._score(candidate), -price, -candidate.trial.limiting_check.ratio

    def _try_splits(self, sizes: list[int], rival: Candidate | None) -> dict[int, Candidate]:
        """Return those that beat `rival`."""
        with ThreadPool(max(1, len(sizes))) as threads:
            found = threads.map(lambda size: self._improved(self._split(size), rival), sizes, 1)
        self._splits |= zip(sizes, found, strict=True)
        return {size: each for size, each in zip(sizes, found, strict=True) if each}

    def _improved(self, layout: Layout, rival: Candidate | None) -> Candidate | None:
        return None if rival and not self._beats(layout, rival) else self._reported(layout, rival)

    def _reported(self, layout: Layout, near: Candidate | None) -> Candidate:
        layout, trial, miss = self._find_edge(layout, near)
        candidate = Candidate(layout, trial, miss, self.scenario.price_per_hour(layout))
        self._on_candidate(self.scenario, candidate)
        return candidate

    def _trial(self, layout: Layout, rate: float) -> Trial:
        if (layout, rate) not in self._trials:
            self._trials[layout, rate] = self._simulate(self.scenario, layout, rate)
        return self._trials[layout, rate]

    @abstractmethod
    def _split(self, size: int) -> Layout: ...

    @abstractmethod
    def _unsplit(self, pool: int, chunked: bool) -> Layout: ...

    @abstractmethod
    def _score(self, candidate: Candidate) -> float: ...

    @abstractmethod
    def _beats(self, layout: Layout, rival: Candidate, gain: float = 1) -> bool:
        """Whether the layout scores over `gain` times as much as `rival`, from one trial."""

    @abstractmethod
    def _find_edge(
        self, layout: Layout, near: Candidate | None
    ) -> tuple[Layout, Trial, Trial | None]:
        """Return the fields of the layout's `Candidate`. It starts with the trial of `_beats`."""


class _MostGoodput(Search):
    """Finds the highest goodput for some machines or some money. The size is the prefill pool's.

    All layouts use one grid of rates, so that they are compared on identical arrivals.
    """

    def __init__(
        self,
        scenario: Scenario,
        simulate: Simulate,
        on_candidate: OnCandidate,
        guessed_rate: float,
        total: float,
        costs: tuple[float, float],
    ) -> None:
        super().__init__(scenario, simulate, on_candidate)
        self._total = total * (1 + 1e-9)  # So that 0.3 buys three machines at 0.1.
        self._costs = costs
        self._guessed_rate = guessed_rate
        self._first_size = guessed_rate * self._work[0].prefill_s
        self._max_size = max(1, int((self._total - costs[1]) / costs[0]))
        ends = (guessed_rate / _RATE_RANGE, guessed_rate * _RATE_RANGE)
        self._grid = range(_index_of(ends[0]), _index_of(ends[1]) + 1)

    def _split(self, size: int) -> Layout:
        return Layout(size, max(1, int((self._total - size * self._costs[0]) / self._costs[1])))

    def _unsplit(self, pool: int, chunked: bool) -> Layout:
        return Layout(0, 0, int(self._total / self._costs[pool]), pool, chunked)

    def _score(self, candidate: Candidate) -> float:
        return candidate.rate

    def _beats(self, layout: Layout, rival: Candidate, gain: float = 1) -> bool:
        index = self._index_above(rival, gain)
        return index in self._grid and self._trial(layout, _rate_at(index)).met

    def _index_above(self, rival: Candidate, gain: float = 1) -> int:
        if not rival.rate:
            return self._grid.start
        return _index_of(rival.rate) + int(math.log(gain, RATE_STEP)) + 1

    def _find_edge(
        self, layout: Layout, near: Candidate | None
    ) -> tuple[Layout, Trial, Trial | None]:
        def trial_at(index: int) -> Trial:
            return self._trial(layout, _rate_at(index))

        first, stride, grid = _index_of(self._guessed_rate), _FIRST_RATE_STRIDE, self._grid
        if near and near.rate:
            first = self._index_above(near)
            stride = 1 if self._beats(layout, near) else 2
        edge = first_where(lambda index: not trial_at(index).met, grid, first, stride)
        return layout, trial_at(max(edge - 1, grid.start)), trial_at(edge) if edge in grid else None


def _index_of(rate: float) -> int:
    return round(math.log(rate, RATE_STEP))


def _rate_at(index: int) -> float:
    return float(f"{RATE_STEP**index:.4g}")


class _LeastCost(Search):
    """Finds the cheapest cluster for a rate. The size is the decode pool's.

    It leaves a layout's prefill or mixed pool empty, and then finds how many machines that needs.
    """

    def __init__(
        self, scenario: Scenario, simulate: Simulate, on_candidate: OnCandidate, rate: float
    ) -> None:
        super().__init__(scenario, simulate, on_candidate)
        self._rate = rate
        prefill, decode = rate * self._work[0].prefill_s, rate * self._work[1].decode_s
        if prefill + decode > MAX_MACHINES:
            raise InvalidRequest(
                f"--rate {rate:g} needs about {prefill + decode:,.0f} machines. "
                f"The limit is {MAX_MACHINES:,}."
            )
        self._first_size = math.ceil(decode)
        self._max_size = min(MAX_MACHINES, math.ceil(prefill + 3 * decode) + 1)
        most = min(MAX_MACHINES, math.ceil(_SIZE_RANGE * (1 + prefill + decode)))
        self._counts = range(1, most + 1)

    def _split(self, size: int) -> Layout:
        return Layout(decode=size)

    def _unsplit(self, pool: int, chunked: bool) -> Layout:
        return Layout(mixed_pool=pool, chunked=chunked)

    def _score(self, candidate: Candidate) -> float:
        return candidate.rate / candidate.price_per_hour

    def _beats(self, layout: Layout, rival: Candidate, gain: float = 1) -> bool:
        count = self._most_cheaper_than(layout, rival, gain)
        return count > 0 and self._trial(_filled(layout, count), self._rate).met

    def _most_cheaper_than(self, layout: Layout, rival: Candidate, gain: float = 1) -> int:
        limit = rival.price_per_hour / gain * (1 - 1e-9) if rival.rate else math.inf
        return sum(self.scenario.price_per_hour(_filled(layout, n)) < limit for n in self._counts)

    def _find_edge(
        self, layout: Layout, near: Candidate | None
    ) -> tuple[Layout, Trial, Trial | None]:
        trials: dict[int, Trial] = {}

        def meets(count: int) -> bool:
            trials[count] = self._trial(_filled(layout, count), self._rate)
            return trials[count].met

        work = self._work[layout.mixed_pool]
        first = math.ceil(self._rate * (work.prefill_s + work.decode_s * (not layout.decode)))
        if near and near.rate:
            first = self._most_cheaper_than(layout, near)
        stride = math.ceil(max(1, first) * _FIRST_STRIDE)
        count = min(first_where(meets, self._counts, first, stride), self._counts[-1])
        return _filled(layout, count), trials[count], trials.get(count - 1)


def _filled(layout: Layout, count: int) -> Layout:
    return layout._replace(prefill=count) if layout.decode else layout._replace(mixed=count)
