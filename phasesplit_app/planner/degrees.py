"""Runs the searches of a plan: one for each pair of tensor-parallel degrees worth trying."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.pool import AsyncResult, ThreadPool

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.plan import check_fits
from phasesplit_app.planner.search import Candidate, Search, SearchResult
from phasesplit_app.planner.trial import Scenario


class _Unsplit:
    """The best unsplit layout on the machines so far. It is searched for in the background."""

    def __init__(self, chunked: bool, thread: ThreadPool) -> None:
        self._chunked, self._thread = chunked, thread
        self._searches: list[AsyncResult[None]] = []
        self._best: tuple[Candidate, Hardware] | None = None

    def try_on(self, search: Search, pool: int) -> None:
        def run() -> None:
            if found := search.best_unsplit(pool, self._chunked, self._best and self._best[0]):
                self._best = found, search.scenario.hardware[pool]

        self._searches.append(self._thread.apply_async(run))

    def result(self) -> tuple[Candidate, Hardware]:
        for each in self._searches:
            each.get()
        assert self._best
        return self._best


def search_degrees(
    scenario: Scenario,
    alternatives: Sequence[Sequence[Hardware]],
    search_of: Callable[[Scenario], Search],
) -> tuple[Scenario, SearchResult]:
    """Find the best pair of machines, among the scenario's own and each pool's `alternatives`.

    It moves one pool at a time to the next degree up or down, for as long as that helps. Unsplit
    serving gets its own best machine, so that the comparison is fair.
    """
    pools = [
        sorted([own, *others], key=lambda each: each.tensor_parallel)
        for own, others in zip(scenario.hardware, alternatives, strict=True)
    ]
    untried = [(pools[0].index(scenario.hardware[0]), pools[1].index(scenario.hardware[1]))]
    tried, machines_seen = set(), set()
    refusals: list[InvalidRequest] = []
    best: tuple[Search, Candidate] | None = None
    with ThreadPool(1) as one, ThreadPool(1) as other:
        baselines = _Unsplit(True, one), _Unsplit(False, other)
        while untried:
            tried.add(pair := untried.pop(0))
            hardware = pools[0][pair[0]], pools[1][pair[1]]
            try:
                check_fits(varied := replace(scenario, hardware=hardware))
                search = search_of(varied)
            except InvalidRequest as refusal:  # A KV pool is too small, or the budget is.
                refusals.append(refusal)
                untried += [] if best else _neighbours(pair, pools, tried | set(untried))
                if best or untried:
                    continue
                raise refusals[0] from None
            for pool, machine in enumerate(hardware):
                if id(machine) not in machines_seen:
                    machines_seen.add(id(machine))
                    for baseline in baselines:
                        baseline.try_on(search, pool)
            if split := search.best_split(best and best[1]):
                best, untried = (search, split), _neighbours(pair, pools, tried)
        assert best
        search, split = best
        splits = search.splits(split)
        split = search.best_of(splits)
        is_link_the_limit = search.is_link_the_limit(split)
        unsplits, machines = zip(*(each.result() for each in baselines), strict=True)
    scenario = search.scenario
    if len(tried) > 1:
        scenario = replace(scenario, unsplit_hardware=machines)
        unsplits = tuple(
            replace(each, layout=each.layout._replace(mixed_variant=index))
            for index, each in enumerate(unsplits)
        )
    return scenario, SearchResult(split, unsplits[0], unsplits[1], splits, is_link_the_limit)


def _neighbours(
    pair: tuple[int, int], pools: list[list[Hardware]], tried: set[tuple[int, int]]
) -> list[tuple[int, int]]:
    prefill, decode = pair
    near = [(prefill + step, decode) for step in (-1, 1)]
    near += [(prefill, decode + step) for step in (-1, 1)]
    exist = [(p, d) for p, d in near if 0 <= p < len(pools[0]) and 0 <= d < len(pools[1])]
    return [each for each in exist if each not in tried]
