"""The parser of each POST route: from a body's bytes to all that the handler needs.

A large body is parsed in the sandbox, so a result is picklable and leaves the body behind.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import to_json

from phasesplit.core.errors import InvalidRequest, UnknownModel
from router import limits
from router.api.http import conversion, schemas
from router.api.http.choices import ReplyOptions, TokenText
from router.api.http.responses_api import conversion as responses_conversion
from router.api.http.responses_api import schemas as responses_schemas
from router.inputs.validation import CallContext, Validator, ValidCall


class ResponseOptions(NamedTuple):
    """The parts of a Responses request that shape its response."""

    model: str | None
    stream: bool
    echoed_fields: bytes


def chat(
    validator: Validator, data: bytearray, context: CallContext
) -> tuple[ValidCall, ReplyOptions]:
    body = _parse(schemas.Chat, data, context)
    valid = validator.validate(*conversion.from_chat(body), context)
    stream = body.stream_options if body.stream else None
    return valid, ReplyOptions(body.model, stream, body.logprobs)


def response(
    validator: Validator, data: bytearray, context: CallContext
) -> tuple[ValidCall, ResponseOptions]:
    body = _parse(responses_schemas.Body, data, context)
    conversation, options = responses_conversion.from_body(body)
    valid = validator.validate([conversation], options, context)
    return valid, ResponseOptions(body.model, body.stream, responses_conversion.echoed_fields(body))


def completion(
    validator: Validator, data: bytearray, context: CallContext
) -> tuple[ValidCall, ReplyOptions]:
    body = _parse(schemas.Completion, data, context)
    prompts, options = conversion.from_completion(body)
    valid = validator.validate(prompts, options, context)
    if body.echo:
        tokens = sum(len(request.prompt_ids) for request in valid.requests) * body.n
        values = tokens * (1 + (body.logprobs or 0))
        limits.check_count("tokens and logprobs to echo", values, limits.MAX_ECHOED_VALUES)
        decode = TokenText(validator).decode
        pairs = zip(prompts, valid.requests, strict=True)
        texts = [p if isinstance(p, str) else decode(request.prompt_ids) for p, request in pairs]
        prompts, characters = list(texts), sum(map(len, texts)) * body.n
        limits.check_count("characters to echo", characters, limits.MAX_ECHOED_CHARS)
    needs_texts = body.echo or body.logprobs is not None
    return valid, ReplyOptions(
        body.model,
        body.stream_options if body.stream else None,
        body.logprobs is not None,
        echo=body.echo,
        echo_only=body.token_limit == 0,
        prompt_texts=[each if needs_texts and isinstance(each, str) else None for each in prompts],
    )


def tokenize(validator: Validator, data: bytearray, context: CallContext) -> bytes:
    body = _parse(schemas.Tokenize, data, context)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Give either prompt or messages.")
    prompt = conversion.chat_conversation(body) if body.prompt is None else body.prompt
    ids = validator.encode(prompt, _max_tokens(context), body.add_special_tokens).token_ids
    limits.check_count("tokens", len(ids), _max_tokens(context))
    return to_json({"count": len(ids), "max_model_len": context.max_model_len, "tokens": ids})


def detokenize(validator: Validator, data: bytearray, context: CallContext) -> bytes:
    body = _parse(schemas.Detokenize, data, context)
    if validator.encoder is None:
        raise InvalidRequest("This model has no tokenizer.")
    limits.check_count("tokens", len(body.tokens), _max_tokens(context))
    ids = validator.encode(body.tokens, _max_tokens(context), False).token_ids
    return to_json({"prompt": TokenText(validator).decode(ids)})


def check_model(name: str | None, served_names: Sequence[str]) -> None:
    if name and name not in served_names:
        served = ", ".join(served_names)
        raise UnknownModel(f"There is no model {name[:200]!r}. This serves {served}.")


def _parse(shape: type[schemas.Parsed], data: bytearray, context: CallContext) -> schemas.Parsed:
    body = schemas.parse_body(shape, data)
    check_model(body.model, context.model_names)
    return body


def _max_tokens(context: CallContext) -> int:
    return max(limits.MAX_TOKENIZED_TOKENS, context.max_model_len)
