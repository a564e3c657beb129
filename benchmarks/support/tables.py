"""Formats measurements as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median


def table(rows: Iterable[Sequence[object]]) -> str:
    head, *body = rows
    lines = (head, ["---"] * len(head), *body)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def summarize(values: Sequence[float], decimals: int = 0) -> str:
    """Format the median, followed by the range if there are several values: "12 (10-15)"."""
    middle, low, high = (f"{each(values):.{decimals}f}" for each in (median, min, max))
    return f"{middle} ({low}-{high})" if len(values) > 1 else middle


def medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Given a row of measurements for each round, return the median of each column."""
    return list(map(median, zip(*rounds, strict=True)))
