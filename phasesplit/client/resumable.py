"""Retry and resume logic for one request, shared by the blocking and the asyncio client."""

import logging
import random
import time
from dataclasses import replace
from typing import Any

import grpc

from phasesplit.client.connection import Connection
from phasesplit.client.replies import Chunk, Reply, ReplyBuilder, typed_error
from phasesplit.client.requests import Messages, Options, Prompt, build_request, checked_timeout
from phasesplit.core.errors import PhasesplitError, Unavailable
from phasesplit.rpc.status_codes import ERROR_OF, FINAL_KEY
from phasesplit.v1.inference_pb2 import GenerateResponse

_MIN_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 2.0

_log = logging.getLogger(__name__)


class ResumableRequest:
    """One request, across all the gRPC calls that it takes to finish.

    If the router is lost, the stream waits for `backoff_s` and calls `open_call` again. The new
    call carries the tokens received so far, and the reply continues after them.
    """

    def __init__(
        self, connection: Connection, stub: Any, prompt: Prompt | Messages, options: Options
    ) -> None:
        timeout_s = checked_timeout(options.get("timeout"))
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        self._request = build_request(prompt, options)
        self._connection = connection
        self._stub = stub
        self._builder = ReplyBuilder()
        self._num_starts = 0
        """How many calls the server has accepted, by sending `started`."""
        self._total_backoff_s = 0.0
        """The time spent in backoff since the last token."""

    @property
    def is_finished(self) -> bool:
        return self._builder.is_finished

    def open_call(self) -> Any:
        """Start a Generate call, which resumes the reply if an earlier call had begun it."""
        self._check_open()
        if self._num_starts:
            self._request.resume.generated_ids[:] = self._builder.token_ids
        metadata = self._connection.metadata
        return self._stub.Generate(self._request, timeout=self._remaining_s(), metadata=metadata)

    def add(self, response: GenerateResponse) -> Chunk | None:
        """Record a message from the server, and return its chunk if it has one."""
        if chunk := self._builder.add(response):
            self._total_backoff_s = 0
        elif response.HasField("started"):
            self._request.resume.started.CopyFrom(response.started)
            self._connection.has_answered = True
            self._num_starts += 1
        return chunk

    def reply(self) -> Reply:
        reply = self._builder.reply()
        recoveries = reply.route.recoveries + self._num_starts - 1
        return replace(reply, route=replace(reply.route, recoveries=recoveries))

    def backoff_s(self, error: grpc.RpcError) -> float:
        """Return the seconds to wait before retrying, or raise if the error is final."""
        self._check_open()
        connection = self._connection
        if not self._is_retryable(error) or self._total_backoff_s >= connection.resume_for_s:
            raise typed_error(error, connection.address) from None
        if not self._total_backoff_s:
            _log.info("Lost the server at %s. Trying to resume.", connection.address)
        # Exponential backoff, with jitter so that clients do not all reconnect at once.
        delay_s = min(_MIN_BACKOFF_S + self._total_backoff_s, _MAX_BACKOFF_S) * random.uniform(
            0.5, 1
        )
        trailers: Any = error.trailing_metadata() or ()
        if asked_ms := next((value for key, value in trailers if key == "retry-after-ms"), ""):
            delay_s = max(delay_s, min(int(asked_ms) / 1000, connection.resume_for_s))
        self._total_backoff_s += delay_s
        remaining_s = self._remaining_s()
        return delay_s if remaining_s is None else min(delay_s, remaining_s)

    def _check_open(self) -> None:
        if self._connection.is_closed:
            raise PhasesplitError("The client is closed.") from None

    def _is_retryable(self, error: grpc.RpcError) -> bool:
        # A full queue refuses a new request, but a reply that has begun keeps trying.
        trailers: Any = error.trailing_metadata() or ()
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return self._num_starts > 0 and all(key != "x-should-retry" for key, _ in trailers)
        # An address that has never answered is more likely wrong than restarting.
        is_outage = ERROR_OF.get(error.code()) is Unavailable and self._connection.has_answered
        return is_outage and all(key != FINAL_KEY for key, _ in trailers)

    def _remaining_s(self) -> float | None:
        return None if self._deadline_s is None else max(0, self._deadline_s - time.monotonic())
