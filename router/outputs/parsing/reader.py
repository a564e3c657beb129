"""A cursor over text that is still arriving.

Its reading methods are generators, which yield when they need more text. A parser that calls them
with `yield from` is written as if it had the whole text, and how that was split changes nothing.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Emit = Callable[[str], object]

WHITESPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """An `Emit` for text that is not wanted."""


class Reader:
    def __init__(self) -> None:
        self.recorded: list[str] | None = None
        """While this is a list, the text that is consumed is appended to it."""
        self._text = ""
        self._position = 0
        self._is_complete = False

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._is_complete = is_last

    def rest(self) -> str:
        """Consume and return all that has arrived."""
        return self._consume(len(self._text))

    def peek(self, *options: str) -> Reading[str | None]:
        """Return the longest option that comes next, without consuming it."""
        while True:
            text, position = self._text, self._position
            left = len(text) - position
            if self._is_complete or not any(
                len(each) > left and each.startswith(text[position:]) for each in options
            ):
                found = (each for each in options if text.startswith(each, position))
                return max(found, key=len, default=None)
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        """Consume and return the longest option that comes next."""
        if found := (yield from self.peek(*options)):
            self._consume(self._position + len(found))
        return found

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Consume and return a run of characters. The pattern has the form `[...]*`."""
        taken = ""
        while True:
            match = run.match(self._text, self._position)
            assert match
            taken += self._consume(match.end())
            if self._is_complete or self._position < len(self._text):
                return taken
            yield

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str | None]:
        """Emit the text before the first marker, and consume and return that. None at the end."""
        whole, whole_or_begun = _patterns(markers)
        while True:
            pattern = whole if self._is_complete else whole_or_begun
            match = pattern.search(self._text, self._position)
            if text := self._consume(match.start() if match else len(self._text)):
                emit(text)
            if match and not match.lastgroup:
                return self._consume(match.end())
            if self._is_complete:
                return None
            yield

    def _consume(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self.recorded is not None:
            self.recorded.append(text)
        return text


@lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a marker, and for either that or the start of one at the end of the text."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = {re.escape(each[:end]) for each in markers for end in range(1, len(each))}
    return re.compile(whole), re.compile(rf"(?P<begun>{'|'.join(starts) or '(?!)'})\Z|{whole}")
