"""Writes a call's reply as one HTTP response: as server-sent events, or as one JSON body."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from phasesplit.core.errors import InvalidRequest, PhasesplitError
from router import limits
from router.api.call import ApiCall
from router.api.http.choices import Choice, Part, error_body
from router.api.http.responses_api.events import ResponseEvents
from router.api.http.schemas import StreamOptions

_WRITE_BYTES = 64 << 10


async def stream(
    request: web.Request,
    response: web.StreamResponse,
    call: ApiCall,
    head: Part,
    choices: Sequence[Choice],
    options: StreamOptions,
) -> None:
    # The fields that every event repeats are encoded once.
    opening = b'data: %b,"choices":[' % _json(head)[:-1]
    ending = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
    sends_usage = options.include_usage and options.continuous_usage_stats

    async def send(index: int, part: Part) -> None:
        end = b'],"usage":%b}\n\n' % _json(_usage(call)) if sends_usage else ending
        await call.write(response.write(opening + _json({"index": index, **part}) + end))

    async with _event_stream(request, response, call):
        await _each_part(choices, send)
    usage = _event({**head, "choices": [], "usage": _usage(call)}) if options.include_usage else b""
    await call.write(response.write_eof(usage + b"data: [DONE]\n\n"))


async def join(
    request: web.Request,
    response: web.StreamResponse,
    call: ApiCall,
    head: Part,
    choices: Sequence[Choice],
) -> None:
    joined: dict[int, Part] = {}
    logprobs = [_EncodedLogprobs() for _ in choices]
    count = 0

    async def add(index: int, part: Part) -> None:
        nonlocal count
        if (count := count + logprobs[index].add(part.pop("logprobs"))) > (
            limit := limits.MAX_UNSTREAMED_LOGPROBS
        ):
            raise InvalidRequest(
                f"The reply has over {limit} log-probabilities. Stream it, or ask for fewer."
            )
        joined[index] = choices[index].join(joined.get(index), part)

    await _each_part(choices, add)
    pieces = [_json({**head, "usage": _usage(call)})[:-1], b',"choices":[']
    for index in range(len(choices)):
        opening = _json({"index": index, **joined.pop(index)})[:-1]
        pieces += [b"," * bool(index), opening, b',"logprobs":', *logprobs[index].pieces(), b"}"]
    pieces.append(b"]}")
    await _write_json(request, response, call, pieces)


async def stream_response(
    request: web.Request, response: web.StreamResponse, call: ApiCall, events: ResponseEvents
) -> None:
    (generation,) = call.generations
    async with _event_stream(request, response, call):
        await _write(response, call, events.begin())
        async for delta in generation.deltas():
            await _write(response, call, events.add(delta))
    await _write(response, call, events.finish(generation.finish_reason == "length"))
    await call.write(response.write_eof())


async def join_response(
    request: web.Request, response: web.StreamResponse, call: ApiCall, events: ResponseEvents
) -> None:
    (generation,) = call.generations
    async for delta in generation.deltas():
        list(events.add(delta))
    list(events.finish(generation.finish_reason == "length"))
    await _write_json(request, response, call, [events.body()])


def error_event(error: PhasesplitError) -> bytes:
    return _event(error_body(error))


@asynccontextmanager
async def _event_stream(
    request: web.Request, response: web.StreamResponse, call: ApiCall
) -> AsyncIterator[None]:
    """Open a stream of events. While it is idle, comments keep proxies from closing it."""

    async def keep_alive() -> None:
        with suppress(ConnectionError):
            while True:
                last_write_s = call.last_write_s
                await asyncio.sleep(limits.KEEP_ALIVE_S)
                # A large event is written in pieces, and a comment must not come between them.
                if call.last_write_s == last_write_s and not call.is_writing:
                    await response.write(b": keep-alive\n\n")

    response.content_type = "text/event-stream"
    await response.prepare(request)
    task = asyncio.create_task(keep_alive())
    try:
        yield
    finally:
        task.cancel()


async def _write_json(
    request: web.Request, response: web.StreamResponse, call: ApiCall, pieces: list[bytes]
) -> None:
    response.content_type, response.content_length = "application/json", sum(map(len, pieces))
    await response.prepare(request)
    await _write(response, call, pieces)
    await call.write(response.write_eof())


async def _write(response: web.StreamResponse, call: ApiCall, pieces: Iterable[bytes]) -> None:
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        # In small writes, so that a slow reader does not look like one that has stopped.
        while len(buffer) >= _WRITE_BYTES:
            await call.write(response.write(buffer[:_WRITE_BYTES]))
            del buffer[:_WRITE_BYTES]
    if buffer:
        await call.write(response.write(buffer))


class _EncodedLogprobs:
    """One choice's logprobs, kept as JSON, which takes a fifth of the memory of Python objects."""

    def __init__(self) -> None:
        self._columns: dict[str, list[bytes] | None] = {}

    def add(self, logprobs: Part | None) -> int:
        """Append one part's logprobs, and return how many values they hold."""
        if not logprobs:
            return 0
        for name, values in logprobs.items():
            column = self._columns.setdefault(name, None if values is None else [])
            if values and column is not None:
                column.append(b"," * bool(column) + _json(values)[1:-1])
        chat_tops = (entry["top_logprobs"] for entry in logprobs.get("content", ()))
        return sum(1 + len(top or ()) for top in logprobs.get("top_logprobs") or chat_tops)

    def pieces(self) -> list[bytes]:
        pieces: list[bytes] = []
        for name, column in self._columns.items():
            value = [b"null"] if column is None else [b"[", *column, b"]"]
            pieces += [b"," if pieces else b"{", _json(name), b":", *value]
        return [*pieces, b"}"] if pieces else [b"null"]


async def _each_part(
    choices: Sequence[Choice], take: Callable[[int, Part], Awaitable[None]]
) -> None:
    """Pass each part of each choice to `take`, one at a time, as it becomes ready."""
    if len(choices) == 1:
        async for part in choices[0].parts():
            await take(0, part)
        return
    lock = asyncio.Lock()

    async def follow(index: int) -> None:
        async for part in choices[index].parts():
            async with lock:
                await take(index, part)
                # Let other calls run, since many choices may have many parts ready.
                await asyncio.sleep(0)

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
        "completion_tokens_details": {"reasoning_tokens": call.reasoning_tokens},
    }


def _event(content: object) -> bytes:
    return b"data: %b\n\n" % _json(content)


def _json(content: object) -> bytes:
    return to_json(content, inf_nan_mode="null")
