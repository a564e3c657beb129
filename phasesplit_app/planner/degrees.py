"""Searches for each pool's tensor-parallel degree, when there are timings for several."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.plan import check_fits
from phasesplit_app.planner.search import Candidate, SearchResult
from phasesplit_app.planner.trial import Scenario

RunSearch = Callable[[Scenario, Sequence[int]], SearchResult]
"""Takes a scenario, and the pools on whose hardware to simulate unsplit serving."""


def search_degrees(
    scenario: Scenario,
    alternatives: Sequence[Sequence[Hardware]],
    run_search: RunSearch,
    is_for_rate: bool,
) -> tuple[Scenario, SearchResult]:
    """Find the best pair of machines, among the scenario's own and each pool's `alternatives`.

    It changes one pool at a time, for as long as that helps. Unsplit serving gets its own best
    degree, so that the comparison is fair.
    """

    def score(candidate: Candidate) -> float:
        return candidate.rate / candidate.price_per_hour if is_for_rate else candidate.rate

    pools = [[own, *others] for own, others in zip(scenario.hardware, alternatives, strict=True)]
    untried = [replace(scenario, hardware=(one, other)) for one, other in product(*pools)]
    tried: list[tuple[Scenario, SearchResult]] = []
    refusals: list[InvalidRequest] = []
    best: tuple[Scenario, SearchResult] | None = None

    def is_worth_trying(other: Scenario) -> bool:
        return not best or any(map(operator.is_, other.hardware, best[0].hardware))

    while indexes := [index for index, other in enumerate(untried) if is_worth_trying(other)]:
        other = untried.pop(indexes[0])
        seen = {id(machine) for each, _ in tried for machine in each.hardware}
        distinct = range(1 + (other.hardware[0] is not other.hardware[1]))
        new_pools = [pool for pool in distinct if id(other.hardware[pool]) not in seen]
        try:
            check_fits(other)
            tried.append((other, run_search(other, new_pools or [0])))
            best = max(tried, key=lambda each: score(each[1].best))
        except InvalidRequest as refusal:  # A KV pool is too small, or the budget is.
            refusals.append(refusal)
    if not best:
        raise refusals[0]
    if len(tried) == 1:
        return best
    unsplit_hardware: list[Hardware] = []

    def best_of(pick: Callable[[SearchResult], Candidate]) -> Candidate:
        source, result = max(tried, key=lambda each: score(pick(each[1])))
        layout = pick(result).layout._replace(mixed_variant=len(unsplit_hardware))
        unsplit_hardware.append(source.hardware[layout.mixed_pool])
        return replace(pick(result), layout=layout)

    unsplit, unchunked = best_of(lambda r: r.unsplit), best_of(lambda r: r.unchunked)
    scenario = replace(best[0], unsplit_hardware=tuple(unsplit_hardware))
    return scenario, replace(best[1], unsplit=unsplit, unchunked=unchunked)
