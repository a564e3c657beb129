"""Reads a real prompt from a row of a trace: as text, or in OpenAI's or ShareGPT's form."""

import json
import reprlib
from typing import Any

from phasesplit_app.files.tables import TableRow
from phasesplit_app.loadtest.workloads.workload import RequestSpec, estimated_tokens

PROMPT_NAMES = ("prompt", "messages", "conversations")

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_SHAREGPT_ROLES = ("system", "user", "assistant", "tool")
_TOOL_FIELDS = ("tool_calls", "tool_call_id")
_TEXT_PARTS = ("text", "input_text", "output_text")


class UnusableRow(Exception):
    """A row of a kind that published traces have, and that cannot be sent. It is skipped."""


def prompt_request(row: TableRow, output_tokens: int) -> RequestSpec:
    """If a conversation ends with the assistant's turn, that turn sets the output length."""
    if not (name := row.find(PROMPT_NAMES)):
        raise UnusableRow("its prompt is empty")
    prompt = row[name]
    if name == "prompt" and isinstance(prompt, str):
        characters = _characters({"content": prompt})
    else:
        turns = prompt if isinstance(prompt, list) else [prompt]
        prompt = [_message(row, name, turn) for turn in turns]
        if not any(turn["content"] and turn["role"] != "assistant" for turn in prompt):
            raise UnusableRow("it has no message to answer")
        if prompt[-1]["role"] == "assistant" and (reply := _characters(prompt.pop())):
            output_tokens = estimated_tokens(reply)
        characters = sum(map(_characters, prompt))
    return RequestSpec(estimated_tokens(characters), output_tokens, prompt=prompt)


def _message(row: TableRow, name: str, turn: Any) -> dict[str, Any]:
    fields = {str(key).lower(): value for key, value in turn.items()} if type(turn) is dict else {}
    tools = {key: fields[key] for key in _TOOL_FIELDS if fields.get(key)}
    match fields:
        case {"from": speaker, "value": text}:
            if _role(str(speaker)) not in _SHAREGPT_ROLES or not isinstance(text, str):
                raise UnusableRow(f"it has the turn {reprlib.repr(turn)}")
            return {"role": _role(speaker), "content": text}
        case {"role": str(role), "content": str(text)}:
            return {"role": _role(role), "content": text, **tools}
        case {"role": str(role), "content": list(parts)}:
            return {"role": _role(role), "content": "\n".join(map(_part_text, parts)), **tools}
        case {"role": str(role), "tool_calls": list()} if fields.get("content") is None:
            return {"role": _role(role), "content": "", **tools}
    expected = "a list of messages, each with a role and text content"
    raise row.error(f"{name} has {reprlib.repr(turn)}. It must be {expected}.")


def _role(speaker: str) -> str:
    speaker = speaker.strip().lower()
    return _ROLES.get(speaker, speaker)


def _part_text(part: object) -> str:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
    raise UnusableRow(f"it has the content part {reprlib.repr(part)}, which is not text")


def _characters(message: dict[str, Any]) -> int:
    calls = message.get("tool_calls")
    text: str = message["content"] + (json.dumps(calls, ensure_ascii=False) if calls else "")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UnusableRow("its text has half of a surrogate pair") from None
    return len(text)
