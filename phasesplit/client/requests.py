"""Converts the arguments of `generate`, `chat` and `stream` to a GenerateRequest."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from phasesplit.client.conversation import CHAT_OPTIONS, build_message, set_chat_option
from phasesplit.core.errors import InvalidRequest
from phasesplit.rpc.channels import MAX_REQUEST_BYTES
from phasesplit.v1 import inference_pb2

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]

_MAX_TIMEOUT_S = 365 * 86400


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `chat` and `stream`. None means the default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    cache_salt: str | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    truncate_prompt_tokens: int | None
    priority: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    timeout: float | None
    """The deadline for the whole request, in seconds."""


def build_request(prompt: Prompt | Messages, options: Options) -> inference_pb2.GenerateRequest:
    request = inference_pb2.GenerateRequest()
    try:
        _set_prompt(request, prompt)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(
            "The prompt must be text, a list of token ids, or a list of messages that each have "
            f"a role and a content. It is {reprlib.repr(prompt)}: {error}"
        ) from None
    for name, value in options.items():
        if name not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise InvalidRequest(f"There is no option {name!r}. The options are {known}.")
        if name in CHAT_OPTIONS:
            set_chat_option(request, name, value)
        elif name != "timeout":
            set_option(request.options, name, value)
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"The request has {size} bytes. The limit is {MAX_REQUEST_BYTES}.")
    return request


def checked_timeout(timeout: float | None, name: str = "timeout") -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout < 0:
        raise InvalidRequest(f"{name} is {timeout!r}. It must be 0 or more seconds, or None.")
    # gRPC treats a deadline that overflows as already expired.
    return min(timeout, _MAX_TIMEOUT_S)


def require_messages(messages: Messages) -> Messages:
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) for m in messages):
        raise InvalidRequest(
            'chat takes a list such as [{"role": "user", "content": "Hello"}], '
            f"not {reprlib.repr(messages)}."
        )
    return messages


def _set_prompt(request: inference_pb2.GenerateRequest, prompt: Any) -> None:
    if isinstance(prompt, str):
        request.text = prompt
    elif isinstance(prompt, bytes | Mapping):
        raise TypeError(f"{type(prompt).__name__} is none of these")
    elif (items := list(prompt)) and isinstance(items[0], Mapping):
        request.conversation.messages.extend(map(build_message, items))
    else:
        request.tokens.CopyFrom(inference_pb2.TokenIds(ids=items))


def set_option(options: inference_pb2.Options, name: str, value: Any) -> None:
    if name == "stop" and isinstance(value, str):
        value = [value]
    elif name == "logprobs" and isinstance(value, bool):
        value = 0 if value else None
    try:
        if name == "choice" and value is not None and (isinstance(value, str) or not value):
            raise TypeError("it takes a list of one or more texts")
        is_schema = name == "json_schema" and isinstance(value, Mapping)
        field: dict[str, Any] = {name: json.dumps(value) if is_schema else value}
        options.MergeFrom(inference_pb2.Options(**field))
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"{name} cannot be {reprlib.repr(value)}: {error}") from None
