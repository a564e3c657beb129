"""Writes tools, calls and results as Hermes-format text, for templates without tool support."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, answer with:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def with_tools_as_text(
    messages: list[Message], tools: list[dict[str, Any]] | None
) -> list[Message]:
    turns: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        # Results go in one turn, since Gemma's template insists that turns alternate.
        members = list(run)
        turns += [_results(members)] if are_results else map(_plain, members)
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        if turns[0]["role"] == "system":
            text = f"{turns.pop(0)['content']}\n\n{text}"
        turns.insert(0, {"role": "system", "content": text})
    return turns


def _results(messages: Iterable[Message]) -> Message:
    texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages)
    return {"role": "user", "content": "\n".join(texts)}


def _plain(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = (call["function"] for call in message["tool_calls"])
    parts = [message["content"], *(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, parts))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
