"""Reads a file in OpenAI's batch input format. Memory use does not grow with the file."""

import reprlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic_core import to_json

from phasesplit_app.files.lines import FileError, numbered_lines
from phasesplit_app.files.tables import json_object, plain_name

MAX_CUSTOM_ID_CHARS = 1024
_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


@dataclass(slots=True)
class Entry:
    """One non-empty line of the input."""

    line: int
    digest: str
    """A hash of the model, the line number and the line. Resuming checks the output against it."""
    custom_id: str | int | None = None
    url: str = ""
    model: str = ""
    body: bytes = b""
    problem: str = ""
    """Why the line has no response. Empty for a valid request that has not failed."""
    problem_code: str = "invalid_line"


def read_entries(path: Path, model: str) -> Iterator[Entry]:
    """Yield an entry for each non-empty line, valid or not."""
    if path.exists() and not path.is_file():
        raise FileError(path, None, "the input is read twice, so it must be a regular file.")
    # This table detects duplicate ids. An unnamed SQLite database spills to a temporary file.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.executescript(
            "PRAGMA cache_size = -256; CREATE TABLE ids (id TEXT PRIMARY KEY, line) WITHOUT ROWID"
        )
        for number, line in numbered_lines(path):
            text = line.problem if isinstance(line, FileError) else line.strip()
            if text in ("", "[", "]"):
                continue
            entry = Entry(number, xxhash.xxh3_128_hexdigest(to_json([model, number, text])))
            try:
                if isinstance(line, FileError):
                    raise line
                _parse_into(entry, json_object(path, number, text), seen)
            except FileError as error:
                entry.problem = error.problem
            except ValueError as error:
                entry.problem = str(error)
            yield entry


def count_entries(path: Path, model_names: Sequence[str]) -> int:
    """Count the entries. Raise FileError if no line is a valid request for this model."""
    count, model_matches, first, request = 0, False, None, None
    for entry in read_entries(path, ""):
        count, first = count + 1, first or entry
        if not entry.problem:
            request = request or entry
            model_matches |= entry.model in ("", *model_names)
    if first is None:
        raise FileError(path, None, "the file has no requests.")
    if request is None:
        advice = "No line is a request. Each needs one JSON object with custom_id, url and body."
        raise FileError(path, first.line, f"{first.problem} {advice}")
    if not model_matches:
        advice = f"To answer it with {model_names[0]}, pass that name as --served-model-name."
        raise FileError(path, request.line, f"the line asks for {request.model[:200]!r}. {advice}")
    return count


def _parse_into(entry: Entry, record: dict[str, Any], seen: sqlite3.Connection) -> None:
    """Fill in the entry from a line's JSON object. Raise ValueError if a field is wrong."""
    fields = {plain_name(name[:100]): value for name, value in record.items()}

    def wrong(name: str, wanted: str) -> ValueError:
        value = fields.get(plain_name(name))
        shown = "missing" if value is None else reprlib.repr(value)
        return ValueError(f"{name} is {shown}. It must be {wanted}.")

    custom_id = fields.get("customid")
    if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= MAX_CUSTOM_ID_CHARS:
        raise wrong("custom_id", f"text of 1 to {MAX_CUSTOM_ID_CHARS} characters")
    entry.custom_id = custom_id
    # Not an upsert with RETURNING, which needs SQLite 3.35. RHEL 9 has 3.34.
    key = str(custom_id)
    if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, entry.line)).rowcount:
        (first_line,) = seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
        raise ValueError(f"line {first_line} has the same custom_id.")
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise wrong("method", "POST")
    entry.url = "/v1/" + str(fields.get("url")).strip("/ ").lower().removeprefix("v1/")
    if entry.url not in _URLS:
        raise wrong("url", " or ".join(_URLS))
    if not isinstance(body := fields.get("body"), dict):
        raise wrong("body", "a JSON object")
    entry.model = str(body.get("model") or "")
    entry.body = to_json(body | {"stream": False})
