"""Finds tool calls in a reply as it streams.

Hermes and Qwen put each call between <tool_call> tags, anywhere. Llama 3, and a forced call, are
bare JSON at the start. Text is read a character at a time, so how it was split changes nothing.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from pydantic_core import from_json

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(slots=True)
class ParsedDelta:
    """A piece of the reply's text or, if `index` is set, of that tool call's arguments."""

    text: str
    index: int | None = None
    name: str | None = None
    """Set once, as a call begins."""


class ToolCallParser:
    """A state machine. `_take` is the current state: the method that gets the next character."""

    def __init__(self, names: Collection[str], max_calls: int | None = None) -> None:
        self.calls = 0
        self._names = names
        self._max_calls = max_calls
        self._found: list[ParsedDelta] = []
        self._take: Callable[[str], None] = self._between
        self._held: list[str] = []
        """Characters that become text, unless they turn out to belong to a call."""
        self._tag = ""
        self._call_may_begin = True
        self._after_call = False
        self._object_start = self._depth = 0
        self._in_string = self._escaped = False

    @property
    def has_complete_calls(self) -> bool:
        return self.calls > 0 and self._take != self._in_arguments

    def add(self, text: str, is_last: bool) -> list[ParsedDelta]:
        for character in text:
            self._take(character)
        if is_last and not (self._after_call and self._take == self._between):
            self._release()
        found, self._found = self._found, []
        return found

    def _between(self, character: str) -> None:
        tag = self._tag + character
        tags = (_OPEN, _PYTHON_TAG, _CLOSE) if self._after_call else (_OPEN, _PYTHON_TAG)
        if any(each.startswith(tag) for each in tags):
            self._held.append(character)
            self._tag = "" if tag in tags else tag
            self._call_may_begin |= tag in tags
            if tag == _CLOSE:
                self._held.clear()
        elif self._tag:
            self._release()
            self._between(character)
        elif character == "{" and self._call_may_begin:
            self._object_start, self._take = len(self._held), self._in_head
            self._in_head(character)
        else:
            self._held.append(character)
            if not (character.isspace() or (character == ";" and self._after_call)):
                self._release()

    def _in_head(self, character: str) -> None:
        self._held.append(character)
        if not self._track(character):
            self._take_whole("".join(self._held[self._object_start :]))
        elif character == "{" and self._depth == 2 and len(self._held) - self._object_start < 512:
            head = _HEAD.fullmatch("".join(self._held[self._object_start :]))
            if head and head[1] in self._names:
                self._begin(head[1], "{")
                self._take = self._in_arguments

    def _in_arguments(self, character: str) -> None:
        self._emit(character, self.calls - 1)
        if self._track(character) == 1:
            self._take = self._in_tail

    def _in_tail(self, character: str) -> None:
        if character == "<" and not self._in_string:  # The model left the last brace out.
            self._depth, self._take = 0, self._between
            self._between(character)
        elif not self._track(character):
            self._take = self._between

    def _take_whole(self, text: str) -> None:
        """Parse a complete object. If `name` is not its first key, it cannot be streamed."""
        self._take = self._between
        try:
            call = from_json(text)
            arguments = call.get(
                "arguments", call.get("parameters", {} if len(call) == 1 else None)
            )
            arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            call = arguments = {}
        name = call.get("name")
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
            self._begin(name, json.dumps(arguments, ensure_ascii=False))
        else:
            self._release()

    def _track(self, character: str) -> int:
        """Return how deep in braces and brackets the text is after this character."""
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
        return self._depth

    def _begin(self, name: str, arguments: str) -> None:
        self._held.clear()
        self._after_call = True
        self.calls += 1
        self._emit(arguments, self.calls - 1, name)

    def _release(self) -> None:
        if self._held:
            self._emit("".join(self._held))
        self._held, self._tag = [], ""
        self._call_may_begin = self._after_call = False

    def _emit(self, text: str, index: int | None = None, name: str | None = None) -> None:
        if index is not None and index >= (self._max_calls or self.calls):
            return
        if self._found and self._found[-1].index == index:
            self._found[-1].text += text
        else:
            self._found.append(ParsedDelta(text, index, name))
