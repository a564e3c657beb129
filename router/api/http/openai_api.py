"""The routes of OpenAI's API, and vLLM's /tokenize and /detokenize."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from pydantic_core import to_json

from phasesplit.core.errors import CallerTooSlow, InvalidRequest, PhasesplitError, TooLarge
from phasesplit.rpc.channels import MAX_REQUEST_BYTES
from router import limits
from router.api.auth import Caller
from router.api.call import ApiCall
from router.api.http import parsers, writing
from router.api.http.choices import ChatChoice, Choice, CompletionChoice, ReplyOptions, TokenText
from router.api.http.responses_api.events import ResponseEvents
from router.api.quota import CallQuota
from router.api.service import Parser, RouterService

CALLER = web.RequestKey("caller", Caller)
CALL_ID = web.RequestKey("call_id", str)
QUOTA = web.RequestKey("quota", CallQuota)


def json_response(content: object, status: int = 200) -> web.Response:
    body = to_json(content, inf_nan_mode="null")
    return web.Response(body=body, status=status, content_type="application/json")


class OpenAiApi:
    def __init__(self, service: RouterService) -> None:
        self._service = service
        self._token_text = TokenText(service.validator)
        self._started_at = int(time.time())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, is_chat=True)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, is_chat=False)

    async def respond(self, request: web.Request) -> web.StreamResponse:
        service, response = self._service, web.StreamResponse()
        # An error event is written only once the stream is open, and then `events` exists.
        async with self._call("responses", request, response, lambda e: events.failure(e)) as call:
            options = await service.start(call, parsers.response, await self._read(request))
            events = ResponseEvents(
                call, options.model or service.model_names[0], options.echoed_fields
            )
            with service.uploads.hold(call.tenant) as resize:
                resize(len(options.echoed_fields))  # They can be as large as an upload.
                write = writing.stream_response if options.stream else writing.join_response
                await write(request, response, call, events)
        return response

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        return await self._convert(request, parsers.tokenize)

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        return await self._convert(request, parsers.detokenize)

    async def models(self, request: web.Request) -> web.Response:
        common = {"object": "model", "created": self._started_at, "owned_by": "phasesplit"}
        common["max_model_len"] = self._service.scheduler.info.max_model_len
        if name := request.match_info.get("name"):
            parsers.check_model(name, self._service.model_names)
            return json_response({"id": name, **common})
        listed = [{"id": name, **common} for name in self._service.model_names]
        return json_response({"object": "list", "data": listed})

    async def _generate(self, request: web.Request, is_chat: bool) -> web.StreamResponse:
        service, response = self._service, web.StreamResponse()
        api, parser = ("chat", parsers.chat) if is_chat else ("completions", parsers.completion)
        async with self._call(api, request, response, writing.error_event) as call:
            options = await service.start(call, parser, await self._read(request))
            chat_kind = "chat.completion.chunk" if options.stream else "chat.completion"
            head = {
                "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{call.id}",
                "object": chat_kind if is_chat else "text_completion",
                "created": int(time.time()),
                "model": options.model or service.model_names[0],
            }
            choices = self._choices(call, options, is_chat)
            if options.stream:
                await writing.stream(request, response, call, head, choices, options.stream)
            else:
                await writing.join(request, response, call, head, choices)
        return response

    @asynccontextmanager
    async def _call(
        self,
        api: str,
        request: web.Request,
        response: web.StreamResponse,
        error_event: Callable[[PhasesplitError], bytes],
    ) -> AsyncIterator[ApiCall]:
        """Open a call. An error after the response has begun is written as its last event."""
        try:
            with self._service.call(api, request[CALLER]) as call:
                request[CALL_ID], request[QUOTA] = call.id, call.quota
                yield call
        except PhasesplitError as error:
            if not response.prepared:
                raise
            if isinstance(error, CallerTooSlow):
                _disconnect(request)
            else:
                await _finish(request, response, error_event(error))
        except ConnectionError:
            pass  # The caller has left.

    def _choices(self, call: ApiCall, options: ReplyOptions, is_chat: bool) -> list[Choice]:
        if is_chat:
            return [ChatChoice(options, each, self._token_text) for each in call.generations]
        texts = options.prompt_texts
        n = len(call.generations) // len(texts)
        return [
            CompletionChoice(options, each, self._token_text, texts[index // n])
            for index, each in enumerate(call.generations)
        ]

    async def _convert(self, request: web.Request, parser: Parser[bytes]) -> web.StreamResponse:
        body = await self._service.parse(parser, await self._read(request), request[CALLER].tenant)
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.content_length = len(body)
        with self._service.uploads.hold(request[CALLER].tenant) as resize:
            resize(len(body))  # The response can be as large as an upload.
            await _finish(request, response, body)
        return response

    async def _read(self, request: web.Request) -> bytearray:
        data = bytearray()
        async with self._service.uploads.reading(request[CALLER].tenant) as resize:
            while True:
                # A chunked or compressed body may be larger than its headers say.
                if (size := max(len(data), request.content_length or 0)) > MAX_REQUEST_BYTES:
                    limit = f"The limit is {MAX_REQUEST_BYTES}."
                    raise TooLarge(f"The body has {size} bytes or more. {limit}")
                resize(size)
                try:
                    if not (chunk := await request.content.readany()):
                        return data
                except web.RequestPayloadError:
                    problem = "The body is cut short, or not encoded as it says."
                    raise InvalidRequest(problem) from None
                data += chunk


async def _finish(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Write the end of a response, unless the caller has left or does not read it in time."""
    try:
        async with asyncio.timeout(limits.WRITE_TIMEOUT_S):
            await response.prepare(request)
            await response.write_eof(data)
    except (TimeoutError, ConnectionError):
        _disconnect(request)


def _disconnect(request: web.Request) -> None:
    """Drop the connection and its buffers. Closing it would wait for the caller to read them."""
    if request.transport:
        request.transport.abort()
