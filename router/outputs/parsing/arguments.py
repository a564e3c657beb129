"""Reads a call's arguments in each syntax, and emits them as JSON while they arrive.

Each function returns whether the arguments were complete.
"""

import json
import re
from collections.abc import Mapping

from pydantic_core import from_json

from router.outputs.parsing.reader import WHITESPACE, Emit, Reader, Reading
from router.reply_formats import GEMMA_QUOTE, XML_KEY_START, XML_VALUE_END

_BRACKETS = {"{": 1, "[": 1, "}": -1, "]": -1}
_SCALAR = re.compile(r"[\w.+-]*")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_XML_VALUE_ENDS = (f"\n{XML_VALUE_END}", XML_VALUE_END)
# A JSON string may contain the tag, but never a raw newline.
_XML_JSON_ENDS = (f"\n{XML_VALUE_END}", f"{XML_VALUE_END}\n")


def read_json(reader: Reader, emit: Emit) -> Reading[bool]:
    """Pass one JSON value through as it is written."""
    if not (yield from reader.peek('"', "{", "[")):
        emit(scalar := (yield from reader.take(_SCALAR)))
        return bool(scalar)
    depth = 0
    while mark := (yield from reader.until(('"', *_BRACKETS), emit)):
        emit(mark)
        if mark == '"' and not (yield from _rest_of_json_string(reader, emit)):
            break
        if not (depth := depth + _BRACKETS.get(mark, 0)):
            return True
    return False


def read_gemma(reader: Reader, emit: Emit) -> Reading[bool]:
    """Gemma 4 writes JSON with bare keys, and with strings unescaped between two quote tokens."""
    depth, bare = 0, list[str]()
    marks = (GEMMA_QUOTE, '"', ",", ":", *_BRACKETS)
    while mark := (yield from reader.until(marks, bare.append)):
        if word := "".join(bare).strip():
            emit(_quoted(word) if mark == ":" else _guess_json(word))
        bare.clear()
        if mark == GEMMA_QUOTE:
            if not (yield from _raw_string(reader, (GEMMA_QUOTE,), emit)):
                break
            continue
        emit(f"{mark} " if mark in ",:" else mark)
        if mark == '"' and not (yield from _rest_of_json_string(reader, emit)):
            break
        if not (depth := depth + _BRACKETS.get(mark, 0)):
            return True
    return False


def read_xml(reader: Reader, strings: Mapping[str, bool], emit: Emit) -> Reading[bool]:
    """Qwen writes each value bare, so only the schema tells the string 7 from the number.

    `strings` maps each string parameter to whether it may be null.
    """
    separator = ""
    emit("{")
    while (yield from reader.accept(XML_KEY_START)):
        pieces: list[str] = []
        if not (yield from reader.until((">\n", ">"), pieces.append)):
            return False
        key = "".join(pieces)
        emit(f"{separator}{_quoted(key)}: ")
        separator = ", "
        nulls = [word + end for word in ("null", "None") for end in _XML_VALUE_ENDS]
        if strings.get(key) and (yield from reader.accept(*nulls)):
            emit("null")
        elif key in strings:
            if not (yield from _raw_string(reader, _XML_VALUE_ENDS, emit)):
                return False
        else:
            pieces.clear()
            is_json = yield from reader.peek("{", "[", '"')
            ends = _XML_JSON_ENDS if is_json else _XML_VALUE_ENDS
            if not (yield from reader.until(ends, pieces.append)):
                return False
            emit(_guess_json("".join(pieces)))
        yield from reader.take(WHITESPACE)
    if is_complete := bool((yield from reader.peek("</"))):
        emit("}")
    return is_complete


def _rest_of_json_string(reader: Reader, emit: Emit) -> Reading[bool]:
    while mark := (yield from reader.until(('"', '\\"', "\\\\"), emit)):
        emit(mark)
        if mark == '"':
            return True
    return False


def _raw_string(reader: Reader, ends: tuple[str, ...], emit: Emit) -> Reading[bool]:
    emit('"')
    if end := (yield from reader.until(ends, lambda text: emit(_quoted(text)[1:-1]))):
        emit('"')
    return bool(end)


def _guess_json(text: str) -> str:
    """The JSON for an unquoted value: itself if it is JSON, and otherwise a string."""
    literal = _PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        from_json(literal, allow_inf_nan=False)
    except ValueError:
        return _quoted(text)
    return literal


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
