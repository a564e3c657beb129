"""The routes of OpenAI's API, and vLLM's /tokenize and /detokenize."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from phasesplit.core.errors import InvalidRequest, PhasesplitError, TooLarge, UnknownModel
from router.api.call import ApiCall
from router.api.http import conversion, schemas
from router.api.http.responses import (
    ChatChoice,
    Choice,
    CompletionChoice,
    Part,
    TokenText,
    error_body,
)
from router.api.service import RouterService
from router.inputs.prompts import Prompt

MAX_TOKENIZED = 1_000_000
MAX_WHOLE_LOGPROBS = 1_000_000
_INLINE_BYTES = 64 << 10

CALL_ID = web.RequestKey("call_id", str)
TENANT = web.RequestKey("tenant", bytes)


def json_response(content: object, status: int = 200) -> web.Response:
    body = to_json(content, inf_nan_mode="null")
    return web.Response(body=body, status=status, content_type="application/json")


class OpenAiApi:
    def __init__(self, service: RouterService) -> None:
        self._service = service
        self._token_text = TokenText(service.validator)
        self._started_at = int(time.time())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        async def start(call: ApiCall) -> tuple[schemas.Generate, Sequence[Choice]]:
            body = await self._read(request, schemas.Chat)
            prompts, options = await _run_sized(request, lambda: conversion.from_chat(body))
            await self._service.start(call, prompts, options)
            return body, [ChatChoice(body, each, self._token_text) for each in call.generations]

        return await self._respond(request, "chat", start)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        async def start(call: ApiCall) -> tuple[schemas.Generate, Sequence[Choice]]:
            body = await self._read(request, schemas.Completion)
            prompts, options = await _run_sized(request, lambda: conversion.from_completion(body))
            await self._service.start(call, prompts, options)
            return body, [
                CompletionChoice(body, generation, self._token_text, prompts[index // body.n])
                for index, generation in enumerate(call.generations)
            ]

        return await self._respond(request, "completions", start)

    async def models(self, request: web.Request) -> web.Response:
        common = {"object": "model", "created": self._started_at, "owned_by": "phasesplit"}
        common["max_model_len"] = self._service.registry.max_model_len
        if name := request.match_info.get("name"):
            self._check_model(name)
            return json_response({"id": name, **common})
        listed = [{"id": name, **common} for name in self._service.model_names]
        return json_response({"object": "list", "data": listed})

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, schemas.Tokenize)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("Give either prompt or messages.")

        def read() -> Prompt:
            return conversion.conversation(body, body.tools) if body.prompt is None else body.prompt

        prompt, validator = await _run_sized(request, read), self._service.validator
        encode = partial(validator.encode, prompt, MAX_TOKENIZED, body.add_special_tokens)
        loop = asyncio.get_running_loop()
        tokens = (await loop.run_in_executor(validator.threads_for(prompt), encode)).token_ids
        limit_tokens = self._service.registry.max_model_len
        return json_response(
            {"count": len(tokens), "max_model_len": limit_tokens, "tokens": tokens}
        )

    async def detokenize(self, request: web.Request) -> web.Response:
        body, validator = await self._read(request, schemas.Detokenize), self._service.validator
        if validator.encoder is None:
            raise InvalidRequest("This model has no tokenizer.")

        def decode() -> str:
            checked = validator.encode(body.tokens, MAX_TOKENIZED, False)
            return self._token_text.decode(checked.token_ids)

        return json_response({"prompt": await asyncio.to_thread(decode)})

    async def _read(self, request: web.Request, shape: type[schemas.Parsed]) -> schemas.Parsed:
        limit_bytes = request.client_max_size
        try:
            if (request.content_length or 0) > limit_bytes:
                raise web.HTTPRequestEntityTooLarge(limit_bytes, request.content_length or 0)
            data = await request.read()
        except web.HTTPRequestEntityTooLarge:
            size = max(request.content_length or 0, request.content.total_bytes)
            raise TooLarge(
                f"The body has {size} bytes or more. The limit is {limit_bytes}."
            ) from None
        except web.RequestPayloadError:
            raise InvalidRequest("The body is cut short, or not encoded as it says.") from None
        body = await _run_sized(request, lambda: schemas.parse_body(shape, data))
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        if name and name not in (names := self._service.model_names):
            raise UnknownModel(f"There is no model {name[:200]!r}. This serves {', '.join(names)}.")

    async def _respond(
        self,
        request: web.Request,
        api: str,
        start: Callable[[ApiCall], Awaitable[tuple[schemas.Generate, Sequence[Choice]]]],
    ) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            with self._service.call(api, request[TENANT]) as call:
                request[CALL_ID] = call.id
                body, choices = await start(call)
                chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
                head = {
                    "id": f"{'chatcmpl' if api == 'chat' else 'cmpl'}-{call.id}",
                    "object": chat_kind if api == "chat" else "text_completion",
                    "created": int(time.time()),
                    "model": body.model or self._service.model_names[0],
                }
                if not body.stream:
                    return await _full_response(call, head, choices)
                await stream.prepare(request)
                await _stream(call, head, choices, body.stream_options, stream)
        except PhasesplitError as error:
            if not stream.prepared:
                raise
            await stream.write(_event(error_body(error)))
        except ConnectionError:
            pass  # The caller has left.
        return stream


async def _run_sized(request: web.Request, work: Callable[[], schemas.Item]) -> schemas.Item:
    """Run `work` on the event loop if the body is small, and otherwise on a thread."""
    return work() if request.content.total_bytes <= _INLINE_BYTES else await asyncio.to_thread(work)


async def _full_response(call: ApiCall, head: Part, choices: Sequence[Choice]) -> web.Response:
    joined: dict[int, Part] = {}

    logprobs = 0

    async def add(index: int, part: Part) -> None:
        nonlocal logprobs
        if (logprobs := logprobs + _logprobs_in(part)) > MAX_WHOLE_LOGPROBS:
            raise InvalidRequest(
                f"The reply has over {MAX_WHOLE_LOGPROBS} log-probabilities. "
                "Stream it, or ask for fewer."
            )
        joined[index] = choices[index].join(joined.get(index), part)

    await _each_part(choices, add)
    listed: list[bytes] = []
    for index in range(len(choices)):
        listed.append(to_json({"index": index, **joined.pop(index)}, inf_nan_mode="null"))
        await asyncio.sleep(0)  # Many long choices must not pause the other streams.
    rest = to_json({**head, "usage": _usage(call)}).removesuffix(b"}")
    body = b'%b,"choices":[%b]}' % (rest, b",".join(listed))
    return web.Response(body=body, content_type="application/json")


def _logprobs_in(part: Part) -> int:
    logprobs = part["logprobs"] or {}
    tops = logprobs.get("top_logprobs") or (e["top_logprobs"] for e in logprobs.get("content", ()))
    return sum(1 + len(top or ()) for top in tops)


async def _stream(
    call: ApiCall,
    head: Part,
    choices: Sequence[Choice],
    options: schemas.StreamOptions,
    stream: web.StreamResponse,
) -> None:
    async def send(index: int, part: Part) -> None:
        event = {**head, "choices": [{"index": index, **part}]}
        if options.include_usage:
            event["usage"] = _usage(call) if options.continuous_usage_stats else None
        await stream.write(_event(event))

    await _each_part(choices, send)
    usage = _event({**head, "choices": [], "usage": _usage(call)}) if options.include_usage else b""
    await stream.write_eof(usage + b"data: [DONE]\n\n")


async def _each_part(
    choices: Sequence[Choice], take: Callable[[int, Part], Awaitable[None]]
) -> None:
    """Read all choices concurrently, because a stop string is only noticed when it is read."""

    async def follow(index: int) -> None:
        async for part in choices[index].parts():
            await take(index, part)

    try:
        async with asyncio.TaskGroup() as group:
            for index in range(len(choices)):
                group.create_task(follow(index))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _usage(call: ApiCall) -> dict[str, Any]:
    return {
        "prompt_tokens": call.prompt_tokens,
        "completion_tokens": call.output_tokens,
        "total_tokens": call.prompt_tokens + call.output_tokens,
        "prompt_tokens_details": {"cached_tokens": call.cached_tokens},
    }


def _event(content: object) -> bytes:
    return b"data: %b\n\n" % to_json(content, inf_nan_mode="null")
