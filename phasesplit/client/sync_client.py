"""The blocking client."""

import time
from collections.abc import Iterator
from typing import Self, Unpack

import grpc

from phasesplit.client.connection import RESUME_FOR_S, Connection, Tls
from phasesplit.client.replies import Chunk, Reply, Status, decode_status, typed_errors
from phasesplit.client.requests import Messages, Options, Prompt, checked_timeout, require_messages
from phasesplit.client.resumable import ResumableRequest
from phasesplit.rpc.channels import DEFAULT_ADDRESS
from phasesplit.v1.inference_pb2 import StatusRequest
from phasesplit.v1.inference_pb2_grpc import InferenceStub


class Stream:
    """The chunks of one reply. Leaving a loop over it, or closing it, cancels the request."""

    def __init__(self, exchange: ResumableRequest) -> None:
        self._request = exchange
        self._call = exchange.open_call()
        self._closed = False

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has been read to its end."""
        return self._request.reply()

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __iter__(self) -> Iterator[Chunk]:
        with self:
            while chunk := next(self, None):
                yield chunk

    def __next__(self) -> Chunk:
        while not self._closed:
            try:
                if chunk := self._request.add(next(self._call)):
                    return chunk
            except grpc.RpcError as error:
                # Another thread may close the stream during the read or the backoff.
                if self._closed or self._request.is_finished:
                    break
                time.sleep(self._request.backoff_s(error))
                self._call = self._request.open_call()
        self._call.cancel()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """A connection to a router. Threads may share one."""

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
        self._channel = self._connection.open()
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Continue a text or a list of token ids."""
        return self._collect_reply(prompt, options)

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Answer a conversation, through the model's chat template."""
        return self._collect_reply(require_messages(messages), options)

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Stream:
        """Send a text, token ids or messages, and read the reply as it is generated."""
        return Stream(ResumableRequest(self._connection, self._stub, prompt, options))

    def status(self, *, timeout: float | None = 10) -> Status:
        """Return the server's queue length, routing policy and workers."""
        timeout_s, metadata = checked_timeout(timeout), self._connection.metadata
        with typed_errors(self._connection.address):
            message = self._stub.Status(StatusRequest(), timeout=timeout_s, metadata=metadata)
        self._connection.has_answered = True
        return decode_status(message)

    def close(self) -> None:
        self._connection.is_closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect_reply(self, prompt: Prompt | Messages, options: Options) -> Reply:
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        return stream.reply
