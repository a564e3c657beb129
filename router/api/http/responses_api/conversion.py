"""Converts a Responses request to a conversation and `RequestOptions`."""

import itertools
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.images import read_data_url
from router.api.http import conversion
from router.api.http.responses_api import schemas
from router.inputs.chat.conversation import Content, Conversation, Message, call_of, message_of
from router.inputs.options import RequestOptions


def from_body(body: schemas.Body) -> tuple[Conversation, RequestOptions]:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            raise InvalidRequest(
                f"{name} is not supported, because this server stores no responses. "
                "Send the whole conversation as input."
            )
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequest("Responses have no logprobs. Use /v1/chat/completions for those.")
    messages = [message_of("system", body.instructions)] if body.instructions else []
    messages += (
        [message_of("user", body.input)] if isinstance(body.input, str) else _turns(body.input)
    )
    choice, allowed = body.tool_choice, None
    if isinstance(choice, schemas.NamedFunction):
        allowed, choice = [choice.name], "required"
    elif isinstance(choice, schemas.AllowedTools):
        allowed, choice = [each.name for each in choice.tools], choice.mode
    conversation = conversion.conversation_of(
        body,
        messages,
        body.tools,
        tool_choice=choice,
        allowed_tools=allowed,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
    )
    format, values = body.text.format, dict[str, Any]()
    if format and format.type != "text":
        if format.type == "json_schema" and format.body is None:
            raise InvalidRequest("text.format.schema is missing.")
        values = conversion.schema_options(format.body, format.strict)
    if body.max_output_tokens is not None:
        values["max_tokens"] = body.max_output_tokens
    return conversation, conversion.options_of(body, values)


def echoed_fields(body: schemas.Body) -> bytes:
    """The request's settings that each response object repeats, as the members of a JSON object."""
    names = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "metadata"}
    names |= {"max_output_tokens", "temperature", "top_p"}
    format = body.text.format or schemas.TextFormat(type="text", schema=None)
    shown = None if format.type == "json_schema" else {"type"}
    text = {"format": format.model_dump(include=shown, by_alias=True)}
    fields = body.model_dump(include=names) | {"text": text}
    return to_json(fields | {"store": False, "truncation": "disabled"})[1:-1]


def _turns(items: list[schemas.Item]) -> Iterator[Message]:
    """Consecutive reasoning, assistant and call items are the pieces of one message."""

    def is_assistants(item: schemas.Item) -> bool:
        if isinstance(item, schemas.MessageItem):
            return item.role == "assistant"
        return not isinstance(item, schemas.ResultItem)

    for are_assistants, run in itertools.groupby(items, is_assistants):
        if are_assistants:
            yield _assistant_message(list(run))
            continue
        for item in run:
            if isinstance(item, schemas.ResultItem):
                yield message_of("tool", _content(item.output or ""), tool_call_id=item.call_id)
            elif isinstance(item, schemas.MessageItem):
                yield message_of(item.role, _content(item.content))


def _assistant_message(items: list[schemas.Item]) -> Message:
    parts: list[str | bytes] = []
    reasoning, calls = [], []
    for item in items:
        if isinstance(item, schemas.MessageItem):
            content = _content(item.content)
            parts += [content] if isinstance(content, str) else content
        elif isinstance(item, schemas.ReasoningItem):
            reasoning += [part.text for part in item.content or item.summary or ()]
        elif isinstance(item, schemas.CallItem):
            calls.append(call_of(item.call_id, item.name, item.arguments))
    return message_of("assistant", parts, reasoning="\n".join(reasoning), tool_calls=calls)


def _content(content: schemas.Parts | str) -> Content:
    if isinstance(content, str):
        return content
    return [
        read_data_url(part.image_url) if isinstance(part, schemas.ImagePart) else part.text
        for part in content
    ]
