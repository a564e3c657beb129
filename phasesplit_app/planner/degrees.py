"""Searches for each pool's tensor-parallel degree, when there are timings for several."""

from collections.abc import Callable, Sequence
from dataclasses import replace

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
    """Try each pool's `alternatives` in turn, and keep the best before going to the next pool.

    Unsplit serving gets its own best degree, so that the comparison is fair.
    """

    def score(candidate: Candidate) -> float:
        return candidate.rate / candidate.price_per_hour if is_for_rate else candidate.rate

    best = run_search(scenario, range(1 + (scenario.hardware[0] is not scenario.hardware[1])))
    tried = [(scenario, best)]
    for pool, machines in enumerate(alternatives):
        prefill, decode = scenario.hardware
        for machine in machines:
            other = replace(scenario, hardware=(prefill, machine) if pool else (machine, decode))
            try:
                check_fits(other)
                tried.append((other, result := run_search(other, [pool])))
            except InvalidRequest:
                continue  # Its KV pool is too small, or the budget does not suit its price.
            if score(result.best) > score(best.best):
                scenario, best = other, result
    if len(tried) == 1:
        return scenario, best
    unsplit_hardware: list[Hardware] = []

    def best_of(pick: Callable[[SearchResult], Candidate]) -> Candidate:
        source, result = max(tried, key=lambda each: score(pick(each[1])))
        layout = pick(result).layout
        unsplit_hardware.append(source.mixed_hardware(layout))
        return replace(pick(result), layout=layout._replace(mixed_pool=1 + len(unsplit_hardware)))

    unsplit, unchunked = best_of(lambda r: r.unsplit), best_of(lambda r: r.unchunked)
    scenario = replace(scenario, unsplit_hardware=tuple(unsplit_hardware))
    return scenario, replace(best, unsplit=unsplit, unchunked=unchunked)
