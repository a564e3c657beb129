"""Converts OpenAI's request bodies to prompts and `RequestOptions`."""

import json
from collections.abc import Sequence
from typing import Any, cast

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.images import read_data_url
from router import limits
from router.api.http import schemas
from router.inputs.chat.conversation import Conversation, Message, Tool, call_of, message_of
from router.inputs.options import RequestOptions
from router.inputs.prompts import Prompt

DEFAULT_COMPLETION_TOKENS = 16
_ANY_OBJECT = {"type": "object"}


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
    choice, allowed = body.tool_choice, None
    if isinstance(choice, schemas.Tool):
        allowed, choice = [choice.function.name], "required"
    elif isinstance(choice, schemas.AllowedToolChoice):
        listed = choice.allowed_tools
        choice, allowed = listed.mode, [each.function.name for each in listed.tools]
    conversation = chat_conversation(
        body,
        tool_choice=choice,
        allowed_tools=allowed,
        parallel_tool_calls=body.parallel_tool_calls,
    )
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    return [conversation], _options(body, logprobs=logprobs)


def chat_conversation(body: schemas.Chat | schemas.Tokenize, **more: Any) -> Conversation:
    messages, functions = list(map(_message, body.messages or ())), [t.function for t in body.tools]
    return conversation_of(
        body, messages, functions, reasoning_effort=body.reasoning_effort, **more
    )


def conversation_of(
    body: schemas.TemplateFields,
    messages: list[Message],
    functions: Sequence[schemas.Function],
    **more: Any,
) -> Conversation:
    return Conversation(
        messages,
        [Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions],
        body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        **more,
    )


def options_of(body: schemas.SamplingFields, overrides: dict[str, Any]) -> RequestOptions:
    values = {name: getattr(body, name) for name in schemas.SamplingFields.model_fields} | overrides
    if isinstance(body.stop, str):
        values["stop"] = [body.stop]
    return RequestOptions(**{name: value for name, value in values.items() if value is not None})


def schema_options(schema: schemas.Json | None, strict: bool | None) -> dict[str, Any]:
    """The options for one of OpenAI's formats. Without a schema, it is any JSON object."""
    text = json.dumps(_ANY_OBJECT if schema is None else schema)
    return {"json_schema": text, "is_schema_strict": bool(strict)}


def _options(body: schemas.GenerateBody, **overrides: Any) -> RequestOptions:
    return options_of(body, {"max_tokens": body.token_limit, **overrides, **_format(body)})


def _format(body: schemas.GenerateBody) -> dict[str, Any]:
    """The options for the structured output that the body asks for, if any."""
    outputs, response = body.structured_outputs, body.response_format
    given: list[tuple[str, Any]] = [
        ("json_schema", body.guided_json),
        ("json_schema", outputs.json_schema),
        ("json_schema", _ANY_OBJECT if outputs.json_object else None),
        ("regex", body.guided_regex),
        ("regex", outputs.regex),
        ("choice", body.guided_choice),
        ("choice", outputs.choice),
    ]
    formats = [
        {name: json.dumps(value) if isinstance(value, dict) else value}
        for name, value in given
        if value is not None
    ]
    if response and response.type == "json_schema":
        if not response.json_schema:
            raise InvalidRequest("response_format.json_schema is missing.")
        formats.append(schema_options(response.json_schema.body, response.json_schema.strict))
    elif response and response.type == "json_object":
        formats.append(schema_options(None, None))
    if len(formats) > 1:
        raise InvalidRequest("Give only one format for the reply.")
    if formats == [{"choice": []}]:
        raise InvalidRequest("choice cannot be []: it takes a list of one or more texts.")
    return formats[0] if formats else {}


def _message(message: schemas.Message) -> Message:
    content = message.content
    if content is None and message.role not in ("assistant", "tool", "function"):
        raise InvalidRequest("Only an assistant's message or a tool's result may have no content.")
    calls = [(call.id, call.function) for call in message.tool_calls or ()]
    calls += [(None, message.function_call)] if message.function_call else []
    return message_of(
        message.role,
        list(map(_part, content))
        if isinstance(content, list)
        else content or message.refusal or "",
        reasoning=message.reasoning_content or message.reasoning,
        tool_calls=[call_of(call_id, each.name, each.arguments) for call_id, each in calls],
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _part(part: schemas.ContentPart) -> str | bytes:
    if isinstance(part, schemas.ImagePart):
        return read_data_url(part.image_url.url)
    return part.text if isinstance(part, schemas.TextPart) else part.refusal
