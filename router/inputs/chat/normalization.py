"""Rewrites a conversation into one that the chat template can render, with no text lost.

Each step applies only if the template lacks a capability, so a conversation that it already
renders gets the same prompt as from transformers.
"""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from hashlib import sha256

from router.inputs.chat.capabilities import Capabilities
from router.inputs.chat.conversation import Content, Message, message_of
from router.inputs.chat.tool_text import result_as_text, with_calls_as_text
from router.reply_formats import ReplyFormat

_FILLERS = {"user": "", "assistant": "..."}
"""The content of a turn that is only there to keep roles alternating."""


def normalize(messages: list[Message], can: Capabilities, format: ReplyFormat) -> list[Message]:
    if format.reasoning and not can.reasoning:
        messages = _with_inline_reasoning(
            messages, format.reasoning.opener, format.reasoning.closer
        )
    messages = [
        each
        for message, results in _with_results(messages)
        for each in _tool_turns(message, results, can, format)
    ]
    messages = _place_system_messages(messages, can)
    start = int(messages[0]["role"] == "system")
    roles = [each["role"] for each in messages[start:]]
    if ("user" not in roles and not can.no_user) or (
        roles[:1] == ["assistant"] and not can.assistant_first
    ):
        messages.insert(start, message_of("user", _FILLERS["user"]))
    if not can.any_order:
        messages = list(_alternating(_merged(messages)))
    if start and not (can.system_without_final_user or messages[-1]["role"] == "user"):
        return _system_in_user_message(messages)
    return _system_in_user_message(messages) if start and not can.system else messages


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """Add text to the system message, or add one."""
    if messages[0]["role"] != "system":
        return [message_of("system", text), *messages]
    return [_merge([messages[0], message_of("system", text)]), *messages[1:]]


def _with_inline_reasoning(messages: list[Message], opener: str, closer: str) -> list[Message]:
    """Move reasoning into the content. Like other templates, keep only that of the current turn."""
    last_user = max((i for i, each in enumerate(messages) if each["role"] == "user"), default=-1)
    return [
        each | {"content": f"{opener}{each['reasoning_content']}{closer}{each['content']}"}
        if index > last_user and each["role"] == "assistant" and "reasoning_content" in each
        else each
        for index, each in enumerate(messages)
    ]


def _with_results(messages: list[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Group each message with the tool results that follow it."""
    groups: list[tuple[Message | None, list[Message]]] = []
    for message in messages:
        if message["role"] != "tool":
            groups.append((message, []))
        elif groups:
            groups[-1][1].append(message)
        else:
            groups.append((None, [message]))
    return groups


def _tool_turns(
    message: Message | None, results: list[Message], can: Capabilities, format: ReplyFormat
) -> Iterator[Message]:
    """Yield a message and its results, as several turns if need be."""
    # No template shows an image in a result, so those follow as the user's.
    images = [part for each in results for part in _parts(each["content"]) if type(part) is bytes]
    results = [each | {"content": _text(each["content"])} for each in results]
    calls = message.get("tool_calls", []) if message else []
    pairs, unpaired = _pair(calls, results, can)
    answers = [result for _, result in pairs if result]
    if message and calls and can.calls:
        if message["content"] and not can.content_with_calls:
            yield message_of("assistant", message["content"])
            message = message | {"content": ""}
        for batch in [pairs] if can.parallel_calls else ([pair] for pair in pairs):
            yield message | {"tool_calls": [call for call, _ in batch]}
            yield from (result for _, result in batch if result)
            message = message_of("assistant", "")
    elif message:
        yield with_calls_as_text(message, format.calls) if calls else message
        unpaired = answers + unpaired
    if can.results_without_call:
        yield from unpaired
    elif unpaired:
        yield _merge(list(map(result_as_text, unpaired)), "\n")
    if images:
        yield message_of("user", [*images])


def _pair(
    calls: list[Message], results: list[Message], can: Capabilities
) -> tuple[list[tuple[Message, Message | None]], list[Message]]:
    """Give each call its result, since most templates match them by position. Return the rest."""
    by_id: defaultdict[str, deque[Message]] = defaultdict(deque)
    for each in results:
        by_id[each.get("tool_call_id", "")].append(each)
    pairs: list[tuple[Message, Message | None]] = []
    for call in calls:
        waiting, function = by_id[call["id"]] or by_id[""], call["function"]
        if isinstance(function["arguments"], str) and not can.text_arguments:
            function = function | {"arguments": {"arguments": function["arguments"]}}
        call = call | {"id": _call_id(call["id"], can), "function": function}
        labels = {"tool_call_id": call["id"], "name": function["name"]}
        pairs.append((call, waiting.popleft() | labels if waiting else None))
    rest = itertools.chain.from_iterable(by_id.values())
    return pairs, [
        each | {"tool_call_id": _call_id(each.get("tool_call_id", ""), can)} for each in rest
    ]


def _call_id(given: str, can: Capabilities) -> str:
    """A hash gives the same id in every request, which keeps the prefix cache."""
    if can.any_call_id or re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return sha256(given.encode()).hexdigest()[:9]


def _place_system_messages(messages: list[Message], can: Capabilities) -> list[Message]:
    """Merge the leading ones. A later one keeps its place, as the user's."""
    if can.later_system:
        return messages
    leading = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    rest = messages[len(leading) :]
    rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
    return [_merge(leading), *rest] if leading else rest


def _system_in_user_message(messages: list[Message]) -> list[Message]:
    system, rest = messages[0] | {"role": "user"}, messages[1:]
    if rest and rest[0]["role"] == "user":
        return [_merge([system, rest[0]]), *rest[1:]]
    return [system, *rest]


def _merged(messages: list[Message]) -> Iterator[Message]:
    for speaker, run in itertools.groupby(messages, _speaker):
        members = list(run)
        yield from [_merge(members)] if speaker else members


def _alternating(messages: Iterable[Message]) -> Iterator[Message]:
    """Insert a turn where one side would speak twice, with only calls and results in between."""
    last = None
    for message in messages:
        if speaker := _speaker(message):
            if speaker == last:
                other = "user" if speaker == "assistant" else "assistant"
                yield message_of(other, _FILLERS[other])
            last, message = speaker, message | {"content": message["content"] or _FILLERS[speaker]}
        elif "tool_calls" in message and last == "assistant":
            yield message_of(last := "user", _FILLERS["user"])
        yield message


def _speaker(message: Message) -> str | None:
    """The role, if this is a message that must alternate. Calls and their results need not."""
    is_turn = message["role"] in _FILLERS and "tool_calls" not in message
    return message["role"] if is_turn else None


def _merge(messages: list[Message], separator: str = "\n\n") -> Message:
    contents = [each["content"] for each in messages if each["content"]]
    if all(isinstance(each, str) for each in contents):
        return messages[-1] | {"content": separator.join(contents)}
    parts: list[str | bytes] = []
    for first, *rest in map(_parts, contents):
        # Where two messages' texts meet they become one part, as templates add no separator.
        if parts and isinstance(parts[-1], str) and isinstance(first, str):
            parts[-1] += separator + first
        else:
            parts.append(first)
        parts += rest
    return messages[-1] | {"content": parts}


def _parts(content: Content) -> list[str | bytes]:
    return [content] if isinstance(content, str) else content


def _text(content: Content) -> str:
    return "\n".join(part for part in _parts(content) if isinstance(part, str))
