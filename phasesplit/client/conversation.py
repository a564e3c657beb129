"""Converts messages, tools and the other options of a chat from OpenAI's form to protobuf."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from phasesplit.client.content import build_part
from phasesplit.core.errors import InvalidRequest
from phasesplit.v1.inference_pb2 import ChatMessage, Conversation, GenerateRequest, Tool, ToolCall

CHAT_OPTIONS = frozenset(Conversation.DESCRIPTOR.fields_by_name) - {"messages"}


def build_message(message: Any) -> ChatMessage:
    """Raise TypeError or ValueError if the message is malformed."""
    if not isinstance(message, Mapping):
        raise TypeError("a message has no content")
    fields, content = dict(message), message.get("content")
    if content is None and not (fields.get("tool_calls") or fields.get("role") == "tool"):
        raise TypeError("a message has no content")
    if isinstance(content, list | tuple):
        fields["parts"] = list(map(build_part, fields.pop("content")))
    elif not isinstance(content, str | None):
        raise TypeError("a message's content must be text, or a list of texts and images")
    fields["tool_calls"] = list(map(_call, fields.get("tool_calls") or ()))
    return ChatMessage(**fields)


def set_chat_option(request: GenerateRequest, name: str, value: Any) -> None:
    if value is None or value in ({}, []):
        return
    if not request.HasField("conversation"):
        raise InvalidRequest(f"{name} needs a prompt that is a list of messages.")
    try:
        request.conversation.MergeFrom(Conversation(**_fields(name, value)))
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        raise InvalidRequest(f"{name} cannot be {reprlib.repr(value)}: {error}") from None


def _fields(name: str, value: Any) -> dict[str, Any]:
    match name, value:
        case "chat_template_kwargs", _:
            return {name: json.dumps(value)}
        case "tools", _:
            return {name: list(map(_tool, value))}
        case "tool_choice", {"function": {"name": function}}:
            return {name: "required", "allowed_tools": [function]}
        case "tool_choice", {"allowed_tools": {"mode": mode, "tools": tools}}:
            allowed = [_tool(each).name for each in tools]
            return {name: mode if allowed else "none", "allowed_tools": allowed}
    return {name: value}


def _tool(tool: Any) -> Tool:
    match tool:
        case {"function": {"name": _} as function}:
            fields: dict[str, Any] = dict(function)
            schema = fields.pop("parameters", None)
            return Tool(parameters=json.dumps(schema) if schema else "", **fields)
    raise TypeError('a tool has the form {"type": "function", "function": {"name": ...}}')


def _call(call: Any) -> ToolCall:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            return ToolCall(id=call.get("id"), name=name, arguments=text)
    raise TypeError('a call has the form {"id": ..., "function": {"name": ..., "arguments": ...}}')
