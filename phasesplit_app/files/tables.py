"""Reads rows of named values from a CSV or JSON Lines file."""

import contextlib
import csv
import itertools
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from phasesplit_app.files.lines import MAX_LINE_BYTES, FileError, text_lines

MAX_TITLE_LINES = 50

_GROUPED = re.compile(r"\d{1,3}([,.'\s])\d{3}(\1\d{3})*")
"""An integer with thousands separators, such as 1,234 or 1.234.567."""
_MARKED = re.compile(r"(\d{1,3}([,.])\d{3}(?:\2\d{3})*)(?!\2)[,.](\d*)")
"""A number with thousands separators and a different decimal mark, such as 1.600,5."""
_NUMBER = re.compile(r"\+?\d+([.,]00?|([.,]\d+)?[eE]\+?\d+)?")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a name for matching: "Context Tokens" and "context_tokens" become equal."""
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class TableRow:
    path: Path
    line: int
    values: Mapping[str, Any]
    """Keyed by `plain_name` of the column."""

    def error(self, problem: str) -> FileError:
        return FileError(self.path, self.line, problem)

    def find(self, names: Sequence[str]) -> str | None:
        """Return the first of these names under which the row has a value."""
        return next((n for n in names if self.values.get(plain_name(n)) not in (None, "")), None)

    def require(self, names: Sequence[str]) -> str:
        """Like `find`, but raise FileError if the row has none of them."""
        if name := self.find(names):
            return name
        if empty := next((name for name in names if plain_name(name) in self.values), None):
            raise self.error(f"{empty} is empty.")
        raise self.error(f"there is no column or field {' or '.join(names)}.")

    def __getitem__(self, name: str) -> Any:
        return self.values[plain_name(name)]

    def count(self, name: str, highest: int) -> int:
        """Parse a whole number from 1 to `highest`."""
        text = str(self[name])
        # A count has no fraction, so a mark followed by three digits is a thousands separator.
        if isinstance(self[name], str) and _GROUPED.fullmatch(text):
            text = re.sub(r"\D", "", text)
        number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.0
        if number.is_integer() and 1 <= number <= highest:
            return int(number)
        shown = reprlib.repr(self[name])
        raise self.error(f"{name} is {shown}. It must be a whole number from 1 to {highest:,}.")

    def number(self, name: str, lowest: float, highest: float) -> float:
        """Parse a number with a decimal point or comma, and optional thousands separators."""
        text, shown = re.sub(r"['\s]", "", str(self[name])), reprlib.repr(self[name])
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise self.error(f"{name} is {shown}, which is ambiguous. Use a decimal point.")
        if parts := _MARKED.fullmatch(text):
            text = f"{parts[1].replace(parts[2], '')}.{parts[3] or 0}"
        with contextlib.suppress(ValueError):
            if lowest <= (number := float(text.replace(",", "."))) <= highest:
                return number
        raise self.error(f"{name} is {shown}. It must be from {lowest:g} to {highest:,.0f}.")


def read_rows(path: Path, known_names: Collection[str]) -> Iterator[TableRow]:
    """Detect the file's format, and return its rows.

    Title lines are skipped: the table begins at the first JSON object, or at the CSV header, which
    is the line with the most `known_names`.
    """
    lines, known = text_lines(path), set(map(plain_name, known_names))
    seen: list[str] = []
    header: tuple[int, list[str], str] | None = None
    most_known = 0
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), 1):
        seen.append(line)
        if not header and line.lstrip().startswith("{"):
            return _json_rows(path, number, itertools.chain([line], lines))
        if not header and re.match(r"\s*\[\s*(\{|$)", line):
            advice = "Put one record on each line, as `jq -c '.[]'` does"
            raise FileError(path, number, f"this is one JSON array. {advice}.")
        for separator in ",;\t|":
            names = [plain_name(cell) for cell in line.split(separator, 1000)]
            if len(known.intersection(names)) > most_known:
                header, most_known = (number, names, separator), len(known.intersection(names))
        if most_known > 1:  # A single match may be just a word in a title.
            break
    if not header:
        problem = f"no line of the first {MAX_TITLE_LINES} is a JSON object or a header with any of"
        raise FileError(path, None, f"{problem} {', '.join(known_names)}.")
    number, names, separator = header
    if twice := [name for name in known if names.count(name) > 1]:
        raise FileError(path, number, f"the column {twice[0]} appears twice.")
    return _csv_rows(path, number, names, separator, itertools.chain(seen[number:], lines))


def json_object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = from_json(line.strip().lstrip("\ufeff").removesuffix(","), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise FileError(path, number, f"it is not JSON: {cause}.") from None
    if not isinstance(record, dict):
        raise FileError(path, number, f"it is {reprlib.repr(record)}, not a JSON object.")
    return record


def _json_rows(path: Path, first_number: int, lines: Iterator[str]) -> Iterator[TableRow]:
    for number, line in enumerate(lines, first_number):
        if line.strip():
            record = json_object(path, number, line)
            yield TableRow(path, number, {plain_name(key): record[key] for key in record})


def _csv_rows(
    path: Path, header_number: int, names: list[str], separator: str, lines: Iterator[str]
) -> Iterator[TableRow]:
    csv.field_size_limit(MAX_LINE_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            number, cells = header_number + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                problem = f"it has {len(cells)} cells, and the header has {len(names)}."
                raise FileError(path, number, problem)
            # Skip empty rows, and the repeated headers of concatenated files.
            if any(cells) and not all(plain_name(c) == n for c, n in zip(cells, names)):  # noqa: B905
                values = dict(itertools.zip_longest(names, cells[: len(names)]))
                yield TableRow(path, number, values)
    except csv.Error as error:
        raise FileError(path, header_number + reader.line_num, f"{error}.") from None
