"""The sandbox's fork server. For each socket that arrives on standard input, it forks a child.

The child reads one task from its socket, and writes back one byte and then the outcome. Only the
router holds the other ends, so unpickling is safe.
"""

import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from phasesplit.core.errors import PhasesplitError

_STACK_BYTES = 8 << 20
"""Workers compile grammars on much larger stacks, so one that fits here fits there."""


def main() -> None:
    control = socket.socket(fileno=0)
    load, modules = pickle.loads(control.recv(1 << 18))  # It may hold a chat template.
    for module in modules:
        importlib.import_module(module)
    state = load()
    gc.freeze()  # Otherwise each child would copy the pages that a collection touches.
    threading.stack_size(_STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(connection, state)
                finally:
                    os._exit(0)


def _serve(connection: socket.socket, state: object) -> None:
    """Run one task on a thread, and return as soon as the router closes the socket."""
    with connection.makefile("rb") as file:
        task, (cpu_s, memory_bytes) = pickle.load(file)
    _limit(resource.RLIMIT_CPU, cpu_s)
    _limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + memory_bytes)
    connection.sendall(b".")
    threading.Thread(target=_run, args=(connection, task, state), daemon=True).start()
    connection.recv(1)


def _run(connection: socket.socket, task: Callable[[Any], object], state: object) -> None:
    """Out of memory or after a Rust panic, it sends nothing, as if the process had been killed."""
    outcome: tuple[object, Exception | None]
    try:
        try:
            outcome = task(state), None
        except PhasesplitError as error:
            outcome = None, error
        except MemoryError:
            return
        except Exception:
            outcome = None, RuntimeError(traceback.format_exc())
        connection.sendall(pickle.dumps(outcome))
    finally:
        os._exit(0)


def _limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


if __name__ == "__main__":
    main()
