"""The search for goodput: the highest request rate at which a server meets its SLO.

`loadtest --sweep`, the planner and the benchmarks all use this search. Each lays its rates on a
grid and searches the grid's indexes, assuming that once a rate misses, every higher rate does.
"""

import math
from collections.abc import Callable, Mapping

SWEEP_PRECISION = 0.1
MAX_SWEEP_RUNS = 16
_STEPS_PER_DOUBLING = 8
"""Neighbouring rates of a sweep are 2 ** (1/8) = 9% apart, which is within SWEEP_PRECISION."""
_MAX_HALVINGS = 3
"""A run at half the rate takes twice as long, so a sweep goes no lower than 1/8 of its start."""


def next_probe(
    holds_at: Mapping[int, bool], grid: range, guess: int, stride: int = 2, growth: int = 2
) -> int | None:
    """Return the next index to test, or None once the first index that holds is known.

    `holds_at` has the results so far of a condition that is false up to some index and true from
    there on, such as "the SLO is missed". The search tests `guess` first. It then walks away from
    it by `stride`, multiplied by `growth` after each step, until the result changes. Then it
    bisects.
    """
    above = min((index for index in holds_at if holds_at[index]), default=grid.stop)
    below = max((index for index in holds_at if index < above), default=grid.start - 1)
    if above - below == 1:
        return None
    if below < (guess := min(max(guess, grid[0]), grid[-1])) < above:
        return guess
    stride *= growth ** (len(holds_at) - 1)
    if below not in grid:
        return max(above - stride, grid[0])
    return (below + above) // 2 if above in grid else min(below + stride, grid[-1])


def first_where(holds: Callable[[int], bool], grid: range, guess: int, stride: int = 2) -> int:
    """Run the whole search. Return the first index where `holds` is true, or else `grid.stop`."""
    holds_at: dict[int, bool] = {}
    while (index := next_probe(holds_at, grid, guess, stride)) is not None:
        holds_at[index] = holds(index)
    return min((index for index in holds_at if holds_at[index]), default=grid.stop)


def next_sweep_index(missed_at: Mapping[int, bool]) -> int | None:
    """Choose a sweep's next run: double or halve the rate until the result changes, then bisect."""
    grid = range(-_MAX_HALVINGS * _STEPS_PER_DOUBLING, MAX_SWEEP_RUNS * _STEPS_PER_DOUBLING)
    index = next_probe(missed_at, grid, 0, stride=_STEPS_PER_DOUBLING, growth=1)
    return index if len(missed_at) < MAX_SWEEP_RUNS else None


def sweep_rate(first_rate: float, index: int) -> float:
    """Return the rate at an index of a sweep's grid, where index 0 is `first_rate`.

    Every eighth rate is a doubling. Each one in between is the geometric mean of the two rates
    that it bisects, rounded to three digits: 1, 1.09, 1.19, 1.3, 1.41, ... 2.
    """
    if index % _STEPS_PER_DOUBLING == 0:
        return math.ldexp(first_rate, index // _STEPS_PER_DOUBLING)
    half = math.gcd(index, _STEPS_PER_DOUBLING)
    low, high = sweep_rate(first_rate, index - half), sweep_rate(first_rate, index + half)
    return float(f"{math.sqrt(low * high):.3g}")


def goodput_bounds(met_at: Mapping[float, bool]) -> tuple[float, float]:
    """Return the goodput (0 if none) and the lowest rate that missed the SLO (inf if none).

    A rate that met the SLO above one that missed it is treated as noise, and does not count.
    """
    lowest_miss = min((rate for rate, met in met_at.items() if not met), default=math.inf)
    return max((rate for rate in met_at if rate < lowest_miss), default=0), lowest_miss
