"""Converts OpenAI's request bodies to prompts and `RequestOptions`."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, cast

from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.images import read_data_url
from router import limits
from router.api.http import schemas
from router.inputs import grammars
from router.inputs.options import RequestOptions
from router.inputs.prompts import Conversation, Prompt, content_of

DEFAULT_COMPLETION_TOKENS = 16
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def from_completion(body: schemas.Completion) -> tuple[list[Prompt], RequestOptions]:
    is_list = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts = cast(list[Prompt], body.prompt if is_list else [body.prompt])
    limits.check_count("choices", len(prompts) * body.n, limits.MAX_CHOICES)
    if (max_tokens := body.token_limit) is None:
        max_tokens = max(DEFAULT_COMPLETION_TOKENS, body.min_tokens or 0)
    elif body.echo and max_tokens == 0:
        max_tokens = 1  # Prompt logprobs come with a first token, which is then dropped.
    return prompts, _options(
        body,
        max_tokens=max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        add_special_tokens=body.add_special_tokens,
    )


def from_chat(body: schemas.Chat) -> tuple[list[Prompt], RequestOptions]:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.")
    tools = [] if body.tool_choice == "none" else body.tools
    if tools and _formats(body):
        raise InvalidRequest('With a format for the reply, tool_choice can only be "none".')
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    options = _options(body, logprobs=logprobs, tool_grammar=_forced_call(body))
    return [conversation(body, tools)], options


def conversation(
    body: schemas.Chat | schemas.Tokenize, tools: Sequence[schemas.Tool]
) -> Conversation:
    described = [tool.model_dump(exclude_none=True) for tool in tools]
    turns = list(map(_turn, body.messages or ()))
    return Conversation(turns, described or None, body.chat_template_kwargs)


def _options(body: schemas.GenerateBody, **overrides: Any) -> RequestOptions:
    values = {name: getattr(body, name) for name in schemas.SamplingFields.model_fields}
    values |= {"max_tokens": body.token_limit, **overrides}
    if isinstance(body.stop, str):
        values["stop"] = [body.stop] if body.stop else []
    for name, value in _formats(body):
        if name == "choice" and not value:
            raise InvalidRequest("choice cannot be []: it takes a list of one or more texts.")
        values[name] = json.dumps(value) if isinstance(value, dict) else value
    return RequestOptions(**{name: value for name, value in values.items() if value is not None})


def _formats(body: schemas.GenerateBody) -> list[tuple[str, Any]]:
    """The structured output that the body asks for, as at most one (option name, value)."""
    outputs, response = body.structured_outputs, body.response_format
    formats: list[tuple[str, Any]] = [
        ("json_schema", body.guided_json),
        ("json_schema", outputs.json_schema),
        ("json_schema", _ANY_OBJECT if outputs.json_object else None),
        ("regex", body.guided_regex),
        ("regex", outputs.regex),
        ("choice", body.guided_choice),
        ("choice", outputs.choice),
    ]
    if response and response.type == "json_schema":
        if not response.json_schema:
            raise InvalidRequest("response_format.json_schema is missing.")
        formats.append(("json_schema", response.json_schema.body))
    elif response and response.type == "json_object":
        formats.append(("json_schema", _ANY_OBJECT))
    if len(formats := [each for each in formats if each[1] is not None]) > 1:
        raise InvalidRequest("Give only one format for the reply.")
    return formats


def _turn(message: schemas.Message) -> dict[str, Any]:
    content = message.content
    if message.function_call:
        raise InvalidRequest("function_call is not supported. Use tool_calls.")
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequest("Only an assistant's message may have tool_calls.")
    if content is None and message.role != "assistant":
        raise InvalidRequest("Only an assistant's message may have no content.")
    turn = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    if isinstance(content, list):
        turn["content"] = content_of(message.role, list(map(_part, content)))
    else:
        turn["content"] = content or ""
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id or "", "type": "function", "function": _called(call.function)}
            for call in message.tool_calls
        ]
    return turn


def _part(part: schemas.TextPart | schemas.ImagePart) -> str | bytes:
    return part.text if part.type == "text" else read_data_url(part.image_url.url)


def _called(function: schemas.CalledFunction) -> dict[str, Any]:
    """Chat templates take the arguments as an object. Arguments that are not JSON stay text."""
    arguments = function.arguments or {}
    with contextlib.suppress(ValueError):
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    return {"name": function.name, "arguments": arguments}


def _forced_call(body: schemas.Chat) -> str:
    """A grammar that forces one tool call. It is bare JSON, so it works for every model."""
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if choice in ("none", "auto"):
        return ""
    if isinstance(choice, schemas.Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions:
        raise InvalidRequest("tool_choice asks for a function that is not in tools.")
    calls, rules = [], []
    for index, function in enumerate(functions):
        opening = grammars.literal(f'{{"name": "{function.name}", "arguments": ')
        calls.append(f'{opening} arguments_{index} "}}"')
        schema = _ANY_OBJECT | (function.parameters or _NO_ARGUMENTS)
        if schema["type"] != "object":
            raise InvalidRequest(f"The parameters of {function.name} must have the type object.")
        rules.append(f"arguments_{index}: {grammars.json_rule(schema)}")
        grammars.check_size(sum(map(len, rules)))
    return grammars.from_rules(f"start: {' | '.join(calls)}", *rules)
