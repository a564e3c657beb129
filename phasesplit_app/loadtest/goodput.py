"""The search for goodput: the highest rate that meets the objective."""

import math
from collections.abc import Mapping

PRECISION = 0.1
MAX_RUNS = 16
_MAX_HALVINGS = 3
"""Each takes twice as long as the run before."""


def goodput(met_at: Mapping[float, bool]) -> float:
    """A rate that met the objective above one that missed it was luck, and does not count."""
    lowest_miss = _lowest_miss(met_at)
    return max((rate for rate, met in met_at.items() if met and rate < lowest_miss), default=0)


def is_settled(met_at: Mapping[float, bool]) -> bool:
    """Whether a rate just above the goodput is known to miss."""
    return _lowest_miss(met_at) <= goodput(met_at) * (1 + PRECISION)


def next_rate(met_at: Mapping[float, bool]) -> float | None:
    """Double or halve until the answer is between two rates, then close in. None when done."""
    low, high = goodput(met_at), _lowest_miss(met_at)
    if len(met_at) >= MAX_RUNS:
        return None
    if high == math.inf:
        return low * 2
    if not low:
        return high / 2 if len(met_at) <= _MAX_HALVINGS else None
    return None if is_settled(met_at) else float(f"{math.sqrt(low * high):.3g}")


def _lowest_miss(met_at: Mapping[float, bool]) -> float:
    return min((rate for rate, met in met_at.items() if not met), default=math.inf)
