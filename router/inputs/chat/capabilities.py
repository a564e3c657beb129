"""Finds out which conversations a chat template supports, by rendering small ones at start-up.

A template may refuse a conversation, or silently drop part of it. Its source does not tell which,
so each probe checks that its texts are all in the prompt, in order.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from phasesplit.core.errors import InvalidRequest
from router.inputs.chat.conversation import Message, Tool, call_of, message_of

Render = Callable[[list[Message], list[Tool]], str]

_MARK = "probe-text-"
_TOOL = Tool("probe_tool", "A probe.", {"type": "object", "properties": {"a": {"type": "string"}}})


class Capabilities(NamedTuple):
    """What a template renders with no text lost. By default, that is everything."""

    system: bool = True
    system_without_final_user: bool = True
    later_system: bool = True
    no_user: bool = True
    assistant_first: bool = True
    any_order: bool = True
    """Users and the assistant need not alternate, and a message may be empty."""
    tools: bool = True
    calls: bool = True
    results: bool = True
    results_without_call: bool = True
    parallel_calls: bool = True
    content_with_calls: bool = True
    any_call_id: bool = True
    text_arguments: bool = True
    reasoning: bool = True


def probe(render: Render, with_tools: bool) -> Capabilities:
    """Templates take other paths when there are tools, so each case is probed by itself."""
    tools = [_TOOL] if with_tools else []

    def prompt_of(script: str) -> str:
        try:
            return render(_conversation(script), tools)
        except InvalidRequest:
            return ""

    def shows(*scripts: str) -> bool:
        return all(_has_marks(prompt_of(each), str(_conversation(each))) for each in scripts)

    if with_tools and _TOOL.name not in prompt_of("user"):
        # Such a template was not trained on calls, whatever it does with them.
        plain = probe(render, with_tools=False)
        return plain._replace(tools=False, calls=False, results=False, results_without_call=False)
    if not shows("user"):
        return Capabilities()  # Perhaps it needs variables. Its own errors then reach the caller.
    calls = shows("user call result")
    results = calls or shows("user assistant result")
    return Capabilities(
        system=shows("system user"),
        system_without_final_user=shows("system user assistant"),
        later_system=shows("system system user", "system user assistant system user"),
        no_user=shows("system"),
        # With tools, Llama 3 shows the first message as the user's, whatever its role.
        assistant_first=shows("assistant user")
        and prompt_of("assistant user") != prompt_of("user user"),
        any_order=shows("user user", "user assistant assistant user", "user empty user"),
        calls=calls,
        results=results,
        results_without_call=results and shows("user assistant result"),
        parallel_calls=shows("user call+call result result"),
        content_with_calls=shows("user assistant+call result assistant user"),
        any_call_id=shows("user long_id result"),
        text_arguments=shows("user text_arguments result"),
        reasoning=shows("user reasoning+call result" if calls else "user reasoning+assistant"),
    )


def _conversation(script: str) -> list[Message]:
    """Build messages from a word for each. `+` joins the pieces of one assistant's message."""
    messages: list[Message] = []
    unanswered: list[str] = []
    marks = (f"{_MARK}{number}" for number in range(10))
    for word in script.split():
        if word in ("system", "user"):
            messages.append(message_of(word, next(marks)))
        elif word == "result":
            call_id = unanswered.pop(0) if unanswered else "a" * 9
            messages.append(message_of("tool", next(marks), tool_call_id=call_id, name=_TOOL.name))
        else:
            message: Message = {"role": "assistant"}
            messages.append(message)
            for piece in word.split("+"):
                if piece == "reasoning":
                    message["reasoning_content"] = next(marks)
                elif piece == "assistant":
                    message["content"] = next(marks)
                elif piece != "empty":
                    unanswered.append(str(len(unanswered)) * (20 if piece == "long_id" else 9))
                    arguments = next(marks) if piece == "text_arguments" else {"a": next(marks)}
                    call = call_of(unanswered[-1], _TOOL.name, arguments)
                    message.setdefault("tool_calls", []).append(call)
            message.setdefault("content", "")
    return messages


def _has_marks(prompt: str, source: str) -> bool:
    """Whether the prompt has each of the source's marks once, and in the same order."""
    pattern = rf"{_MARK}\d"
    return re.findall(pattern, prompt) == re.findall(pattern, source)
