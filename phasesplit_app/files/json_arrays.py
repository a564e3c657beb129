"""Reads the objects of one large JSON array, one at a time and in bounded memory."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from phasesplit_app.files.lines import MAX_LINE_BYTES, NOT_UTF8, FileError, is_text

_READ_CHARACTERS = 1 << 18
_BETWEEN_OBJECTS = re.compile(r"[\s,]*")


def array_objects(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line number, object). `pieces` is the file's text, which must begin with "["."""
    window = _Window(path, pieces)
    window.peek()
    window.advance(window.start + 1)
    while (character := window.peek()) != "]":
        if not character:
            raise window.error("the JSON array has no end, so the file may be cut off.")
        line, value = window.line, window.decode()
        if not isinstance(value, dict):
            raise FileError(path, line, f"it has {reprlib.repr(value)}, not a JSON object.")
        yield line, value
    window.advance(window.start + 1)
    if window.peek():
        raise window.error("there is more text after the JSON array.")


class _Window:
    """The text that has been read from a file, and the position up to which it is parsed."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._decoder = json.JSONDecoder()
        self._text = ""
        self.start, self.line = 0, 1

    def error(self, problem: str) -> FileError:
        return FileError(self._path, self.line, problem)

    def advance(self, end: int) -> None:
        self.line += self._text.count("\n", self.start, end)
        self.start = end

    def peek(self) -> str:
        """Skip spaces and commas, and return the next character, or "" at the end of the file."""
        while True:
            between = _BETWEEN_OBJECTS.match(self._text, self.start)
            self.advance(between.end() if between else self.start)
            if self.start < len(self._text) or not self._read_more():
                return self._text[self.start : self.start + 1]

    def decode(self) -> object:
        """Parse the next value. A syntax error may only mean that it has not been read in full."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.start)
            except json.JSONDecodeError as error:
                is_too_long = len(self._text) - self.start > MAX_LINE_BYTES
                if is_too_long or not self._read_more():
                    self.advance(self.start if is_too_long else max(error.pos, self.start))
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    limit = ", or an object is over the limit of 16 MiB" * is_too_long
                    raise self.error(f"it is not JSON ({cause}){limit}.") from None
            except (ValueError, RecursionError):
                raise self.error("a number is too long, or values are nested too deeply.") from None
            else:
                if not is_text(self._text[self.start : end]):
                    raise self.error(NOT_UTF8)
                self.advance(end)
                return value

    def _read_more(self) -> bool:
        """At least double the unparsed text, so that retries stay linear. False at the end."""
        parts = [self._text[self.start :]]
        wanted = max(_READ_CHARACTERS, len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            wanted -= len(piece)
        if len(parts) > 1:
            self._text, self.start = "".join(parts), 0
        return len(parts) > 1
