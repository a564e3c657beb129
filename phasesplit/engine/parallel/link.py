"""Asynchronous calls between rank 0 and one follower, for everything but steps.

Messages are pickled. The socket pair is private to the two processes.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from phasesplit.core.errors import PhasesplitError, first_line

_LENGTH_BYTES = 4
_RANK_EXITED = "a rank of this worker has exited"


class RankLink:
    def __init__(self, sock: socket.socket) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {
            "start": self._start,
            "cancel": self._cancel,
            "reply": self._take_reply,
        }
        """By name. `notify` runs a plain function of the other end's, and `call` a coroutine."""
        self._socket = sock
        self._writer: asyncio.StreamWriter | None = None
        self._unsent = b""
        """Messages from before `run` began."""
        self._call_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._running: dict[int, asyncio.Task[Any]] = {}

    async def run(self) -> None:
        """Handle messages in order, until the other process exits."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(self._unsent)
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                    name, *arguments = pickle.loads(await reader.readexactly(size))
                    self.handlers[name](*arguments)
        finally:
            self._writer.close()
            for call_id in list(self._replies):
                self._take_reply(call_id, PhasesplitError(_RANK_EXITED))

    def notify(self, name: str, *arguments: object) -> None:
        self.send(encode(name, *arguments))

    def send(self, message: bytes) -> None:
        if not self._writer:
            self._unsent += message
        elif not self._writer.is_closing():
            self._writer.write(message)

    async def call(self, name: str, *arguments: object) -> Any:
        """Return the handler's result, or raise its error.

        Even if this is cancelled, it returns only once the handler has ended, because the KV blocks
        that the handler is copying are freed then.
        """
        if self._writer and self._writer.is_closing():
            raise PhasesplitError(_RANK_EXITED)
        call_id = next(self._call_ids)
        reply = self._replies[call_id] = asyncio.get_running_loop().create_future()
        self.notify("start", call_id, name, arguments)
        try:
            await asyncio.wait([reply])
        except asyncio.CancelledError:
            self.notify("cancel", call_id)
            while not reply.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([reply])
            raise
        if isinstance(result := reply.result(), PhasesplitError):
            raise result
        return result

    def _start(self, call_id: int, name: str, arguments: tuple[object, ...]) -> None:
        task = self._running[call_id] = asyncio.create_task(self.handlers[name](*arguments))
        task.add_done_callback(partial(self._reply, call_id))

    def _cancel(self, call_id: int) -> None:
        if task := self._running.get(call_id):
            task.cancel()

    def _reply(self, call_id: int, task: asyncio.Task[Any]) -> None:
        del self._running[call_id]
        error = asyncio.CancelledError("cancelled") if task.cancelled() else task.exception()
        if error and not isinstance(error, PhasesplitError):
            error = PhasesplitError(first_line(error))  # Other kinds may not survive pickling.
        self.notify("reply", call_id, error or task.result())

    def _take_reply(self, call_id: int, result: object) -> None:
        self._replies.pop(call_id).set_result(result)


def encode(name: str, *arguments: object) -> bytes:
    data = pickle.dumps((name, *arguments))
    return len(data).to_bytes(_LENGTH_BYTES) + data
