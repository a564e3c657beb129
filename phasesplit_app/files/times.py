"""Parses a column of timestamps, in any of the formats in which spreadsheets save them."""

import math
import re
import reprlib
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from operator import sub
from pathlib import Path

from dateutil import parser

from phasesplit_app.files.lines import FileError

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*")
_TIME_OF_DAY = re.compile(r"[\d:.,]+( ?[ap]m)?", re.I)
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2}")
_MINUTES_AND_SECONDS = re.compile(r"\d+:\d+[.,]\d+")
_ADVICE = "Format the column as yyyy-mm-dd hh:mm:ss.000."
_SPREADSHEET_DAYS = range(36_526, 73_051)  # The years 2000 to 2099.
"""Spreadsheets store a date as a number of days since 1899."""
_EPOCH_SECONDS_FROM = 1e8


def seconds_from_start(
    path: Path, cells: Sequence[tuple[int, str]], number_unit_s: float | None
) -> list[float]:
    """Convert (line number, text) cells to seconds since the earliest of them.

    `number_unit_s` is the unit of numeric cells. If it is None, the column should hold dates, and a
    number is taken as spreadsheet days or as seconds. Very large numbers are always Unix time in
    ms, µs or ns.
    """
    if _NUMBER.fullmatch(cells[0][1]) or _GROUPED.fullmatch(cells[0][1]):
        times = [_number(path, *cell) for cell in _without_thousands(path, cells, number_unit_s)]
        for epoch_unit_s in (1e-3, 1e-6, 1e-9):
            if times[0] * epoch_unit_s >= _EPOCH_SECONDS_FROM:
                number_unit_s = epoch_unit_s
        unit_s = number_unit_s or (86_400 if int(times[0]) in _SPREADSHEET_DAYS else 1)
    else:
        day_first = _is_day_first(path, cells)
        times, unit_s = [_date_s(path, *cell, day_first) for cell in cells], 1
        _check_nothing_is_lost(path, cells, times)
    start = min(times)
    return [round((time - start) * unit_s, 6) for time in times]


def _without_thousands(
    path: Path, cells: Sequence[tuple[int, str]], unit_s: float | None
) -> Sequence[tuple[int, str]]:
    """Strip thousands separators, unless the column shows that they could be decimal marks."""
    grouped = [(line, text) for line, text in cells if _GROUPED.fullmatch(text)]
    others = (text for _, text in cells if not _GROUPED.fullmatch(text))
    if not grouped or not all(text.isdecimal() and len(text) < 4 for text in others):
        return cells
    stripped = [(line, re.sub(r"\D", "", text)) for line, text in cells]
    if unit_s == 1e-3 or not all(_NUMBER.fullmatch(text) for _, text in grouped):
        return stripped
    line, text = grouped[0]
    # A point is a decimal mark, unless the times are in order only if it is not: 5, 45, 3.600.
    if "," in text or (_is_ascending(path, stripped) and not _is_ascending(path, cells)):
        problem = f"the mark in the time {text!r} could be for thousands or for decimals."
        raise FileError(path, line, f"{problem} Write times as 1500 or 1.5.")
    return cells


def _is_ascending(path: Path, cells: Sequence[tuple[int, str]]) -> bool:
    numbers = [_number(path, *cell) for cell in cells]
    return numbers == sorted(numbers)


def _check_nothing_is_lost(
    path: Path, cells: Sequence[tuple[int, str]], times_s: Sequence[float]
) -> None:
    """Refuse timestamps whose seconds or dates a spreadsheet has dropped."""
    line, text = cells[0]
    if all(cell.count(":") == 1 for _, cell in cells) and len(set(times_s)) < len(times_s):
        problem = f"times such as {text!r} have lost their seconds, and would replay as bursts."
        raise FileError(path, line, f"{problem} {_ADVICE}")
    if _TIME_OF_DAY.fullmatch(text):
        for (line, text), step_s in zip(cells[1:], map(sub, times_s[1:], times_s), strict=True):
            if abs(step_s) > 12 * 3600:
                problem = f"the time {text!r} has no date, and seems to be on another day."
                raise FileError(path, line, f"{problem} {_ADVICE}")


def _number(path: Path, line: int, text: str) -> float:
    if _NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return number
    raise FileError(path, line, f"the time {reprlib.repr(text)} is not a number like the first.")


def _is_day_first(path: Path, cells: Sequence[tuple[int, str]]) -> bool:
    pairs = {
        (int(found[1]), int(found[2])): (line, text)
        for line, text in reversed(cells)
        if (found := _DAY_AND_MONTH.match(text))
    }
    day_first, month_first = (any(pair[place] > 12 for pair in pairs) for place in (0, 1))
    # If the trace covers a single date, both readings give the same relative times.
    if day_first == month_first and len(pairs) > 1:
        line, text = min(pairs.values())
        problem = f"{reprlib.repr(text)} could have the day or the month first."
        raise FileError(path, line, f"{problem} Write dates as 2023-11-16.")
    return day_first


def _date_s(path: Path, line: int, text: str, day_first: bool) -> float:
    if _MINUTES_AND_SECONDS.fullmatch(text):
        problem = f"the time {reprlib.repr(text)} has lost its date and hour in a spreadsheet."
        raise FileError(path, line, f"{problem} {_ADVICE}")
    try:
        try:
            moment = datetime.fromisoformat(text)  # About 100 times faster than dateutil.
        except ValueError:
            if ":" not in text or len(text) > 100:
                raise
            with warnings.catch_warnings(action="ignore"):  # dateutil warns of unknown time zones.
                moment = parser.parse(text, dayfirst=day_first)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, ArithmeticError):
        problem = f"{reprlib.repr(text)} is not a time such as 2023-11-16 18:17:03.5."
        raise FileError(path, line, problem) from None
