"""Runs work that could crash, hang or use much memory in a short-lived child process.

Tokenizers, image decoders and the grammar compiler are native code that cannot be interrupted, and
parsing a large body holds the GIL. In a child, such work has a CPU and a memory limit, stops when
its caller leaves, and cannot delay the router's streams.

A fork server loads the tokenizer once, and forks a child for each task in a few milliseconds. The
router cannot fork itself, because gRPC's threads do not survive a fork. `fork_server.py` is the
other end of the sockets that are used here.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from phasesplit.core.errors import InvalidRequest, Unavailable

State = TypeVar("State")
Result = TypeVar("Result")

_WALL_TIME_FACTOR = 6
"""A task that uses no CPU is stopped after this multiple of its CPU limit."""
# A process with threads cannot fork safely, and these libraries would start some.
_NO_THREADS = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}


class TaskLimits(NamedTuple):
    cpu_s: int
    memory_bytes: int


class Sandbox(Generic[State]):
    def __init__(self, load: Callable[[], State], modules: Sequence[str]) -> None:
        """The fork server imports `modules` and calls `load`. Each task gets what that returns."""
        self._setup = pickle.dumps((load, modules))
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    def start(self) -> socket.socket:
        """Start the fork server unless it is running. It takes a few seconds to load."""
        if self._control and self._server and self._server.poll() is None:
            return self._control
        self.close()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "router.inputs.fork_server"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _NO_THREADS | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the router. The server exits when it does.
            )
        self._control.send(self._setup)
        self._control.setblocking(False)  # A frozen server must fail its tasks, not the router.
        return self._control

    def close(self) -> None:
        if self._control and self._server:
            self._control.close()
            self._server.kill()
            self._server.wait()
        self._control = self._server = None

    async def run(self, task: Callable[[State], Result], limits: TaskLimits, what: str) -> Result:
        """Return what `task` returns, or raise what it raises. `what` names it in an error."""
        loop, reply = asyncio.get_running_loop(), bytearray()
        ours, theirs = socket.socketpair()
        # Closing our end, as on cancellation, is what stops the child.
        with ours:
            ours.setblocking(False)
            try:
                async with asyncio.timeout(limits.cpu_s * _WALL_TIME_FACTOR):
                    with theirs:
                        socket.send_fds(self.start(), [b"."], [theirs.fileno()])
                    await loop.sock_sendall(ours, pickle.dumps((task, limits)))
                    while data := await loop.sock_recv(ours, 1 << 20):
                        reply += data
            except OSError:  # That includes the timeout. What has arrived tells the cause.
                pass
        if not reply:  # The child sends one byte before it starts the task.
            raise Unavailable(f"{what} could not be started. The router's log may have the cause.")
        try:
            result, error = pickle.loads(memoryview(reply)[1:])
        except (EOFError, pickle.UnpicklingError):
            raise InvalidRequest(
                f"{what} went past a limit of {limits.cpu_s} s of CPU time or "
                f"{limits.memory_bytes >> 20} MiB of memory, or it is nested too deeply."
            ) from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]
