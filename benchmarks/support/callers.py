"""Callers over HTTP and gRPC: cheap readers of streams, and senders of prebuilt bodies."""

import asyncio
import io
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import grpc

from benchmarks.support.bare_grpc import BareGrpcConnection
from benchmarks.support.processes import RunningServer
from phasesplit.client.requests import build_request
from phasesplit.v1.inference_pb2 import GenerateResponse

GENERATE = "/phasesplit.v1.Inference/Generate"
_HTTP_REFUSALS = (400, 413, 429)
_GRPC_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
_ANSWER_TIMEOUT_S = 30

Answered = Callable[[str, str], None]
"""Records an outcome and its detail. A later one replaces an earlier one."""


MESSAGES = [{"role": "user", "content": "What is the capital of France, and why there?"}]

Stream = Callable[[int], AsyncIterator[int]]
"""Requests this many tokens and yields counts of chunks. It skips parsing, to save CPU."""


@asynccontextmanager
async def grpc_streams(router: RunningServer, connections: int = 1) -> AsyncIterator[Stream]:
    async def stream(tokens: int) -> AsyncIterator[int]:
        request, field = build_request(MESSAGES, {"max_tokens": tokens}).SerializeToString(), 0
        async for message in next(protocols).call(GENERATE, request):
            if (field := message[0] >> 3) == GenerateResponse.CHUNK_FIELD_NUMBER:
                yield 1
        assert field == GenerateResponse.FINISHED_FIELD_NUMBER, "the call failed"

    connect, (host, _, port) = (
        asyncio.get_running_loop().create_connection,
        router.grpc.rpartition(":"),
    )
    opened = [await connect(BareGrpcConnection, host, int(port)) for _ in range(connections)]
    protocols = itertools.cycle([protocol for _, protocol in opened])
    try:
        yield stream
    finally:
        for transport, _ in opened:
            transport.close()


@asynccontextmanager
async def http_streams(router: RunningServer) -> AsyncIterator[Stream]:
    async def stream(tokens: int) -> AsyncIterator[int]:
        body = {"messages": MESSAGES, "max_tokens": tokens, "stream": True}
        async with session.post(f"http://{router.http}/v1/chat/completions", json=body) as reply:
            reply.raise_for_status()
            async for data in reply.content.iter_any():
                assert b'data: {"error"' not in data, data
                yield data.count(b'"delta"')

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield stream


class Body(NamedTuple):
    path: str
    """An HTTP route, or `GENERATE`."""
    data: bytes


class Answer(NamedTuple):
    outcome: str
    """One of accepted, refused and failed."""
    detail: str
    seconds: float


@dataclass(frozen=True)
class Caller:
    router: RunningServer
    api_key: str

    async def send(self, body: Body, read_s: float = 1.0) -> Answer:
        """Time the acceptance or refusal. An accepted call is read for `read_s`, then cancelled."""
        send = self._send_grpc if body.path == GENERATE else self._send_http
        began_s, answers = time.perf_counter(), []

        def answered(outcome: str, detail: str) -> None:
            answers.append(Answer(outcome, detail, time.perf_counter() - began_s))
            deadline.reschedule(asyncio.get_running_loop().time() + read_s)

        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S) as deadline:
                await send(body, answered)
        except (TimeoutError, aiohttp.ClientError) as error:
            if not (answers and isinstance(error, TimeoutError)):
                answers.append(Answer("failed", repr(error), time.perf_counter() - began_s))
        return answers[-1]

    async def open_unread(self, body: Body, sent_bytes: int | None = None) -> asyncio.StreamWriter:
        """Send a POST, or only its first `sent_bytes`, on a connection that is never read."""
        host, _, port = self.router.http.rpartition(":")
        _, writer = await asyncio.open_connection(host, int(port))
        writer.transport.pause_reading()
        writer.write(
            f"POST {body.path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body.data)}\r\n"
            f"Authorization: Bearer {self.api_key}\r\n\r\n".encode()
        )
        writer.write(memoryview(body.data)[:sent_bytes])
        return writer

    async def _send_http(self, body: Body, answered: Answered) -> None:
        url, data = f"http://{self.router.http}{body.path}", io.BytesIO(body.data)
        headers = {"Authorization": f"Bearer {self.api_key}"}
        async with aiohttp.request("POST", url, data=data, headers=headers) as response:
            if response.status != 200:
                outcome = "refused" if response.status in _HTTP_REFUSALS else "failed"
                return answered(outcome, f"{response.status} {await response.text()}")
            answered("accepted", "")
            async for data in response.content.iter_any():
                if b'data: {"error"' in data:
                    answered("failed", data[-300:].decode(errors="replace"))

    async def _send_grpc(self, body: Body, answered: Answered) -> None:
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(self.router.grpc, options) as channel:
            metadata = [("authorization", f"Bearer {self.api_key}")]
            stream, has_started = (
                channel.unary_stream(GENERATE)(body.data, metadata=metadata),
                False,
            )
            try:
                async for _ in stream:
                    if not has_started:
                        has_started = True
                        answered("accepted", "")
            except grpc.aio.AioRpcError as error:
                is_refusal = error.code() in _GRPC_REFUSALS and not has_started
                detail = f"{error.code().name} {error.details()}"
                answered("refused" if is_refusal else "failed", detail)
