"""The blocking client."""

from collections.abc import Iterator
from typing import Any, Self, Unpack

import grpc

from phasesplit.client.connection import Connection, Tls
from phasesplit.client.replies import (
    Chunk,
    Reply,
    ReplyBuilder,
    Status,
    decode_status,
    typed_errors,
)
from phasesplit.client.requests import (
    Messages,
    Options,
    Prompt,
    build_request,
    checked_timeout,
    require_messages,
)
from phasesplit.rpc.channels import DEFAULT_ADDRESS
from phasesplit.v1.inference_pb2 import StatusRequest
from phasesplit.v1.inference_pb2_grpc import InferenceStub


class Stream:
    """The chunks of one reply. Leaving a loop over it, or closing it, cancels the request."""

    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address
        self._builder = ReplyBuilder()
        self._closed = False

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has been read to its end."""
        return self._builder.reply()

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __iter__(self) -> Iterator[Chunk]:
        with self:
            while chunk := next(self, None):
                yield chunk

    def __next__(self) -> Chunk:
        with typed_errors(self._address):
            while not self._closed:
                try:
                    if chunk := self._builder.add(next(self._call)):
                        return chunk
                except grpc.RpcError:
                    if not self._closed:  # Another thread may close it during the wait.
                        raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """A connection to a router. Threads may share one."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False
    ) -> None:
        """The key defaults to PHASESPLIT_API_KEY. `tls` is True, or a CA certificate's path."""
        self._connection = Connection(address, api_key, tls)
        self._channel = self._connection.open()
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Continue a text or a list of token ids."""
        return self._whole(prompt, options)

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Answer a conversation, through the model's chat template."""
        return self._whole(require_messages(messages), options)

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Stream:
        """Send a text, token ids or messages, and read the reply as it is generated."""
        timeout = checked_timeout(options.get("timeout"))
        call = self._stub.Generate(
            build_request(prompt, options), timeout=timeout, metadata=self._connection.metadata
        )
        return Stream(call, self._connection.address)

    def status(self, *, timeout: float | None = 10) -> Status:
        with typed_errors(self._connection.address):
            message = self._stub.Status(
                StatusRequest(),
                timeout=checked_timeout(timeout),
                metadata=self._connection.metadata,
            )
        return decode_status(message)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _whole(self, prompt: Prompt | Messages, options: Options) -> Reply:
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        return stream.reply
