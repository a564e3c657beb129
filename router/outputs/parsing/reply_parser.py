"""The streaming parser for every format in `router/reply_formats.py`."""

import re
import secrets
import string
from dataclasses import dataclass
from typing import Literal

from pydantic_core import from_json, to_json

from router.outputs.parsing.arguments import read_gemma, read_json, read_xml
from router.outputs.parsing.reader import WHITESPACE, Reader, Reading, discard
from router.reply_formats import HERMES, LLAMA, ReplySpec, ReplyStart

PartKind = Literal["content", "reasoning", "arguments"]

_NEWLINES = re.compile(r"\n*")
_NAME = re.compile(r"[\w.:/-]*")
_PUNCTUATION = re.compile(r"[\s,:]*")
_BETWEEN_CALLS = re.compile(r"[\s,;\]]*")
_CLOSERS = ("</function>", "</tool_call>", "<tool_call|>")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"type"', '"id"', *_ARGUMENT_KEYS)


@dataclass(slots=True)
class ReplyPart:
    """A piece of the reply's content, of its reasoning, or of one call's arguments."""

    kind: PartKind
    text: str
    call_index: int = 0
    name: str = ""
    """The function's name. It and the id come only with a call's first part."""
    call_id: str = ""


class ReplyParser:
    """Text that only begins like a call, or calls a function that is not offered, is content."""

    def __init__(self, spec: ReplySpec) -> None:
        self.is_reasoning = spec.start is ReplyStart.IN_REASONING
        self._spec = spec
        self._reader = Reader()
        self._parts: list[ReplyPart] = []
        self._num_calls = 0
        self._in_call = False
        self._space = ""
        """Trailing whitespace. It is held back, and dropped if a call or a closer follows."""
        self._only_content_is_left = False
        self._parsing = self._read_reply()

    @property
    def has_complete_calls(self) -> bool:
        return self._num_calls > 0 and not self._in_call

    def add(self, text: str, is_last: bool) -> list[ReplyPart]:
        if self._only_content_is_left:
            return [ReplyPart("content", text)] if text else []
        self._reader.add(text, is_last)
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        return parts

    def _read_reply(self) -> Reading[None]:
        spec, reader = self._spec, self._reader
        reasoning, skipped = spec.format.reasoning, spec.format.skipped
        call_openers, leading_openers = self._call_openers()
        markers = (*skipped, *call_openers)
        if reasoning and not reasoning.only_at_start:
            markers += (reasoning.opener,)
        leading = (*markers, *leading_openers)
        if reasoning and spec.start is ReplyStart.MAY_REASON:
            leading += (reasoning.opener,)
        if spec.start is ReplyStart.IN_REASONING:
            yield from self._read_reasoning()
        # At the start, only markup has been read so far.
        at_start = spec.start is not ReplyStart.IN_CONTENT
        while True:
            marker = None
            if at_start:
                if not spec.has_grammar:
                    self._space += yield from reader.take(WHITESPACE)
                if not (marker := (yield from reader.accept(*leading))):
                    at_start = False
                    if (yield from self._is_at_bare_call()):
                        yield from self._read_calls("")
            is_answer = spec.has_answer_format and not self._num_calls
            if not marker and (is_answer or not markers):
                self._only_content_is_left = True
                self._space += reader.rest()
                break
            if not (marker := marker or (yield from reader.until(markers, self._emit_content))):
                break
            if reasoning and marker == reasoning.opener:
                self._space = ""
                yield from self._read_reasoning()
            elif marker not in skipped:
                at_start = False
                yield from self._read_calls(marker)
            elif skipped[marker]:
                yield from reader.until((skipped[marker],), discard)
        if self._space and not self._num_calls:
            self._emit("content", self._space)

    def _call_openers(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The texts that begin a call anywhere, and those that do so only at the start."""
        spec, calls = self._spec, self._spec.format.calls
        if not spec.tools:
            return (), ()
        if spec.has_grammar:
            return (calls.opener,), ()
        # Models that were not trained on their template's format often fall back on these two.
        common = (HERMES.calls.opener, LLAMA.calls.opener)
        return (calls.opener, *calls.other_openers, *common), calls.leading_openers

    def _is_at_bare_call(self) -> Reading[bool]:
        spec, calls = self._spec, self._spec.format.calls
        if not spec.has_grammar:
            return bool(spec.tools and (yield from self._reader.peek("{")))
        starts = calls.before_name if calls.opener_is_optional else ()
        heads = [start + name + calls.after_name for start in starts for name in spec.tools]
        return bool((yield from self._reader.peek(*heads)))

    def _read_reasoning(self) -> Reading[None]:
        reader, reasoning = self._reader, self._spec.format.reasoning
        assert reasoning
        self.is_reasoning = True
        yield from reader.take(_NEWLINES)
        yield from reader.until((reasoning.closer,), self._emit_reasoning)
        self.is_reasoning, self._space = False, ""
        yield from reader.take(_NEWLINES)

    def _read_calls(self, opener: str) -> Reading[None]:
        """Read the calls that follow one opener. What turns out to be no call becomes content."""
        reader, calls = self._reader, self._spec.format.calls
        reader.recorded = [opener]
        yield from reader.take(WHITESPACE)
        if opener and (yield from reader.accept("[")):
            yield from reader.take(WHITESPACE)
        while True:
            if (yield from reader.accept("{")):
                yield from self._read_json_call()
            elif calls.name_end is not None:
                yield from self._read_named_call(calls.name_end)
            if reader.recorded is not None:  # `_begin_call` was not reached.
                self._emit_content("".join(reader.recorded))
                reader.recorded = None
                return
            between = yield from reader.take(_BETWEEN_CALLS)
            while (yield from reader.accept(*_CLOSERS)):
                between = yield from reader.take(_BETWEEN_CALLS)
            self._space = between[len(between.rstrip()) :]
            if not (yield from reader.peek("{")):
                return
            reader.recorded = []

    def _read_named_call(self, name_end: str) -> Reading[None]:
        """Read a call whose name stands before its arguments, outside any JSON."""
        reader, spec, calls = self._reader, self._spec, self._spec.format.calls
        if (yield from reader.accept(calls.before_name[0].strip())) is None:
            return
        if (name := (yield from reader.take(_NAME))) not in spec.tools:
            return
        if name_end and not (yield from reader.until((name_end,), discard)):
            return
        yield from reader.take(WHITESPACE)
        is_object, emit = (yield from reader.peek("{")), self._emit_arguments
        if is_object:
            self._begin_call(name)
            read = read_gemma if calls.arguments == "gemma" else read_json
            self._in_call = not (yield from read(reader, emit))
        elif calls.arguments == "xml":
            self._begin_call(name)
            self._in_call = not (yield from read_xml(reader, spec.tools[name], emit))

    def _read_json_call(self) -> Reading[None]:
        """Read the rest of an object with a name and arguments, which stream if they follow it."""
        reader, has_begun = self._reader, False
        members: dict[str, object] = {}
        while True:
            yield from reader.take(_PUNCTUATION)
            if not (key := (yield from reader.accept(*_CALL_KEYS))):
                break
            yield from reader.take(_PUNCTUATION)
            name = self._offered(members.get('"name"'))
            if name and key in _ARGUMENT_KEYS and not has_begun and (yield from reader.peek("{")):
                self._begin_call(name)
                has_begun = True
                self._in_call = not (yield from read_json(reader, self._emit_arguments))
                continue
            pieces: list[str] = []
            yield from read_json(reader, pieces.append)
            members[key] = _loaded("".join(pieces))
            if key == '"name"' and not (has_begun or self._offered(members[key])):
                return
        # Skip any other members. The last brace may be missing, as small models often leave it out.
        while has_begun and (yield from reader.peek('"')):
            for _ in ("key", "value"):
                yield from read_json(reader, discard)
                yield from reader.take(_PUNCTUATION)
        if (yield from reader.accept("}")) and not has_begun:
            arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), {})
            arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
            if (name := self._offered(members.get('"name"'))) and isinstance(arguments, dict):
                self._begin_call(name)
                self._emit_arguments(to_json(arguments).decode())
                self._in_call = False

    def _offered(self, name: object) -> str:
        return name if isinstance(name, str) and name in self._spec.tools else ""

    def _begin_call(self, name: str) -> None:
        self._reader.recorded, self._space, self._in_call = None, "", True
        self._num_calls += 1
        if self._keeps_call:
            self._parts.append(ReplyPart("arguments", "", self._num_calls - 1, name, _call_id()))

    @property
    def _keeps_call(self) -> bool:
        return self._num_calls <= (self._spec.max_calls or self._num_calls)

    def _emit_arguments(self, text: str) -> None:
        if self._keeps_call:
            self._emit("arguments", text, self._num_calls - 1)

    def _emit_reasoning(self, text: str) -> None:
        self._emit_holding_space("reasoning", text)

    def _emit_content(self, text: str) -> None:
        self._emit_holding_space("content", text)

    def _emit_holding_space(self, kind: PartKind, text: str) -> None:
        if words := text.rstrip():
            self._emit(kind, self._space + words)
            self._space = text[len(words) :]
        else:
            self._space += text

    def _emit(self, kind: PartKind, text: str, call_index: int = 0) -> None:
        append_part(self._parts, ReplyPart(kind, text, call_index))


def append_part(parts: list[ReplyPart], part: ReplyPart) -> None:
    """Append a part, or extend the last one if this continues it."""
    if parts and (last := parts[-1]).kind == part.kind and last.call_index == part.call_index:
        last.text += part.text
    else:
        parts.append(part)


def _loaded(text: str) -> object:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return None


def _call_id() -> str:
    """Nine letters and digits, which is the only form that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
