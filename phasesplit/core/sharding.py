"""Which heads and columns each rank of a tensor-parallel worker holds.

These are pure functions of the model and the degree, so one worker can work out another's shards.
"""

from itertools import pairwise
from typing import NamedTuple

MAX_DEGREE = 64

_LARGEST_UNIT = 128
"""Columns are split at multiples of this where possible, so that quantization groups stay whole."""
_MIN_UNITS_PER_RANK = 16
"""With this many units for each rank, a rank that has one more has at most 6% more work."""


class Shard(NamedTuple):
    rank: int = 0
    degree: int = 1


def split_evenly(count: int, parts: int) -> list[range]:
    """Split `range(count)` into consecutive parts whose lengths differ by at most one."""
    return [range(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def split_columns(columns: int, degree: int) -> list[range]:
    """Each rank's part of a matrix's outputs."""
    unit = _LARGEST_UNIT
    while unit > 1 and columns % (unit * degree) and columns < _MIN_UNITS_PER_RANK * unit * degree:
        unit //= 2
    parts = split_evenly(-(-columns // unit), degree)
    return [range(part.start * unit, min(part.stop * unit, columns)) for part in parts]


def split_kv_heads(kv_heads: int, degree: int) -> list[range]:
    """Each rank's KV heads. With fewer heads than ranks, several ranks hold a copy of one head."""
    if kv_heads >= degree:
        return split_evenly(kv_heads, degree)
    holders = split_evenly(degree, kv_heads)
    return [range(head, head + 1) for head, ranks in enumerate(holders) for _ in ranks]


def split_query_heads(heads: int, kv_heads: int, degree: int) -> list[range]:
    """Each rank's query heads. The ranks that hold the same KV head divide its query heads."""
    group = heads // kv_heads
    if kv_heads >= degree:
        return [scaled(own, group) for own in split_evenly(kv_heads, degree)]
    return [
        range(head * group + part.start, head * group + part.stop)
        for head, ranks in enumerate(split_evenly(degree, kv_heads))
        for part in split_evenly(group, len(ranks))
    ]


def scaled(items: range, size: int) -> range:
    """The columns of these consecutive items, such as heads, when each has `size` columns."""
    return range(items.start * size, items.stop * size)


def as_slice(items: range) -> slice:
    return slice(items.start, items.stop, items.step)
