"""Reads rows of named values from a CSV file, a JSON Lines file or a JSON array."""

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

from phasesplit_app.files.json_arrays import array_objects
from phasesplit_app.files.lines import MAX_LINE_BYTES, FileError, text_lines, text_pieces

MAX_TITLE_LINES = 50

_ARRAY_START = re.compile(r"\s*\[\s*([]{]|$)")
_GROUPED = re.compile(r"\d{1,3}([,.'\s])\d{3}(\1\d{3})*")
"""An integer with thousands separators, such as 1,234 or 1.234.567."""
_MARKED = re.compile(r"(\d{1,3}([,.])\d{3}(?:\2\d{3})*)(?!\2)[,.](\d*)")
"""A number with thousands separators and a different decimal mark, such as 1.600,5."""
_NUMBER = re.compile(r"\+?\d+([.,]00?|([.,]\d+)?[eE]\+?\d+)?")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a name for matching: "Context Tokens" and "context_tokens" become equal."""
    return re.sub(r"[\W_]", "", name.casefold())


def plain_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in record.items()}


@dataclass(frozen=True)
class TableRow:
    path: Path
    line: int
    values: Mapping[str, Any]
    """Keyed by `plain_name` of the column."""
    position: int | None = None
    """Its place in a JSON array, from 1. A whole array is often on one line."""

    def error(self, problem: str) -> FileError:
        place = f"object {self.position}: " if self.position else ""
        return FileError(self.path, self.line, place + problem)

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

    def count(self, name: str, highest: int, lowest: int = 1) -> int:
        """Parse a whole number from `lowest` to `highest`."""
        text = str(self[name])
        # A count has no fraction, so a mark followed by three digits is a thousands separator.
        if isinstance(self[name], str) and _GROUPED.fullmatch(text):
            text = re.sub(r"\D", "", text)
        number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else -1.0
        if number.is_integer() and lowest <= number <= highest:
            return int(number)
        shown = reprlib.repr(self[name])
        expected = f"a whole number from {lowest} to {highest:,}"
        raise self.error(f"{name} is {shown}. It must be {expected}.")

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
    pieces = text_pieces(path)
    opening: list[str] = []
    while len(opening) < MAX_TITLE_LINES and not "".join(opening[-1:]).strip():
        opening.append(next(pieces, ""))
    pieces = itertools.chain(filter(None, opening), pieces)
    if _ARRAY_START.match(opening[-1]):
        objects = enumerate(array_objects(path, pieces), 1)
        return (TableRow(path, line, plain_keys(each), place) for place, (line, each) in objects)
    lines, known = text_lines(path, pieces), set(map(plain_name, known_names))
    seen: list[str] = []
    header: tuple[int, list[str], str] | None = None
    most_known = 0
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), 1):
        seen.append(line)
        if not header and line.lstrip().startswith("{"):
            return _json_rows(path, number, itertools.chain([line], lines))
        if not header and _ARRAY_START.match(line):
            raise FileError(path, number, "a JSON array must begin the file. Remove what is above.")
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
            yield TableRow(path, number, plain_keys(json_object(path, number, line)))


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
