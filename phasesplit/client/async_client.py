"""The asyncio client, which mirrors the blocking one."""

import asyncio
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from phasesplit.client.connection import RESUME_FOR_S, Connection, Tls
from phasesplit.client.replies import Chunk, Reply, Status, decode_status, typed_errors
from phasesplit.client.requests import Messages, Options, Prompt, checked_timeout, require_messages
from phasesplit.client.resumable import ResumableRequest
from phasesplit.rpc.channels import DEFAULT_ADDRESS
from phasesplit.v1.inference_pb2 import StatusRequest
from phasesplit.v1.inference_pb2_grpc import InferenceStub


class AsyncStream:
    """The chunks of one reply. Leaving a loop over it, or closing it, cancels the request."""

    def __init__(self, exchange: ResumableRequest) -> None:
        self._request = exchange
        self._call = exchange.open_call()
        self._closed = False

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has been read to its end."""
        return self._request.reply()

    async def aclose(self) -> None:
        self._closed = True
        self._call.cancel()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        async with self:
            while chunk := await anext(self, None):
                yield chunk

    async def __anext__(self) -> Chunk:
        while not self._closed:
            try:
                if not (response := await self._call.read()):
                    break
                if chunk := self._request.add(response):
                    return chunk
            except grpc.RpcError as error:
                if self._closed or self._request.is_finished:
                    break
                await asyncio.sleep(self._request.backoff_s(error))
                self._call = self._request.open_call()
            except asyncio.CancelledError:
                # gRPC raises this too when another task closes the stream during the wait.
                task = asyncio.current_task()
                if not self._closed or (task and task.cancelling()):
                    raise
        self._call.cancel()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncClient:
    """A connection to a router. It belongs to the event loop in which it is first used."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls = False,
        resume_for: float | None = RESUME_FOR_S,
    ) -> None:
        """`api_key` defaults to PHASESPLIT_API_KEY. `tls` is True, or a CA certificate's path.

        If the router is lost, a request retries for up to `resume_for` seconds, and continues from
        its last token.
        """
        self._connection = Connection(address, api_key, tls, resume_for)

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Continue a text or a list of token ids."""
        return await self._collect_reply(prompt, options)

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Answer a conversation, through the model's chat template."""
        return await self._collect_reply(require_messages(messages), options)

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> AsyncStream:
        """Send a text, token ids or messages, and read the reply as it is generated."""
        return AsyncStream(ResumableRequest(self._connection, self._stub, prompt, options))

    async def status(self, *, timeout: float | None = 10) -> Status:
        """Return the server's queue length, routing policy and workers."""
        timeout_s, metadata = checked_timeout(timeout), self._connection.metadata
        with typed_errors(self._connection.address):
            message = await self._stub.Status(StatusRequest(), timeout=timeout_s, metadata=metadata)
        self._connection.has_answered = True
        return decode_status(message)

    async def close(self) -> None:
        self._connection.is_closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return self._connection.open_async()

    @cached_property
    def _stub(self) -> Any:
        return InferenceStub(self._channel)

    async def _collect_reply(self, prompt: Prompt | Messages, options: Options) -> Reply:
        async with self.stream(prompt, **options) as stream:
            async for _ in stream:
                pass
        return stream.reply
