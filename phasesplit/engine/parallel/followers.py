"""Rank 0's handle on the other ranks of its worker: it starts, commands, watches and ends them."""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import psutil

from phasesplit.core.errors import StartupError
from phasesplit.engine.parallel.link import RankLink, encode
from phasesplit.engine.watchdog import HUNG_AFTER_S, EngineHung

_CHECK_EVERY_S = 0.25
_GIVE_UP_AFTER_S = 30.0
"""How long start-up may go on after a follower has exited."""

_log = logging.getLogger(__name__)


class _Follower(NamedTuple):
    rank: int
    process: subprocess.Popen[bytes]
    commands: Connection
    link: RankLink


class RankLost(EngineHung, StartupError):
    """A follower has failed. The worker cannot go on without it."""


class Followers:
    """The processes of a worker's ranks after the first. A worker of one rank has none.

    Commands run on a follower's main thread, in order.
    """

    def __init__(self, degree: int = 1, module: str = "") -> None:
        """Each runs `module` with its rank, rank 0's pid, and three inherited file descriptors."""
        self.degree = degree
        self.on_close: Callable[[], None] = lambda: None
        """Must make a collective that waits for a follower return."""
        self.shared_memory = -1
        """A file that every rank has open, through which the collectives connect."""
        if degree > 1:
            if sys.platform != "linux":
                raise StartupError("Tensor parallelism needs Linux.")
            self.shared_memory = os.memfd_create("phasesplit-collectives")
        self._all = [self._start(rank, module) for rank in range(1, degree)]
        self.links = [each.link for each in self._all]

    def __bool__(self) -> bool:
        return self.degree > 1

    def tell(self, command: str, *arguments: object) -> None:
        """Have every follower run a command. This does not wait for them."""
        if self._all:
            message = pickle.dumps((command, arguments))
            for each in self._all:
                try:
                    each.commands.send_bytes(message)
                except OSError:
                    raise self._failure_of(each) from None

    def answers(self) -> list[Any]:
        """Wait for each follower's result of a command that has one."""
        results = []
        for each in self._all:
            try:
                results.append(each.commands.recv())
            except (EOFError, OSError):
                raise self._failure_of(each) from None
            if isinstance(error := results[-1], StartupError):
                raise RankLost(f"Rank {each.rank}: {error}")
        return results

    def ask(self, command: str, *arguments: object) -> list[Any]:
        self.tell(command, *arguments)
        return self.answers()

    def notify(self, name: str, *arguments: object) -> None:
        """`RankLink.notify` on every link."""
        message = encode(name, *arguments)
        for link in self.links:
            link.send(message)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Watch the followers before there is an event loop. If start-up fails, end them."""
        has_started = threading.Event()

        def release_if_one_exits() -> None:
            while not has_started.wait(_CHECK_EVERY_S):
                if exited := self._exited():
                    self.on_close()
                    # Nothing can interrupt NCCL, or ranks that are connecting.
                    if not has_started.wait(_GIVE_UP_AFTER_S):
                        _log.error("The worker is exiting: %s", self._failure_of(exited[0]))
                        os._exit(1)

        if self._all:
            threading.Thread(target=release_if_one_exits, name="followers", daemon=True).start()
        try:
            yield
            self.ask("ping")
        except BaseException as error:
            # A collective's own error would only say that a connection was closed.
            exited = self._exited()
            is_known = isinstance(error, StartupError | KeyboardInterrupt)
            cause = self._failure_of(exited[0]) if exited and not is_known else error
            self.close()
            raise cause from error.__cause__
        finally:
            has_started.set()

    async def watch(self) -> None:
        """Serve the links. Raise `RankLost` as soon as a follower exits or stops answering."""
        async with asyncio.TaskGroup() as group:
            for each in self._all:
                group.create_task(self._serve_link(each))
                group.create_task(self._ping(each))

    def cpu_time_s(self) -> float:
        """The CPU time that the followers have used. Rank 0 sleeps while it waits for them."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return sum(sum(psutil.Process(each.process.pid).cpu_times()[:2]) for each in self._all)
        return 0.0

    def close(self) -> None:
        for each in self._all:
            each.process.kill()
        self.on_close()
        for each in self._all:
            each.process.wait()
        if self.shared_memory >= 0:
            os.close(self.shared_memory)
            self.shared_memory = -1

    def _exited(self) -> list[_Follower]:
        return [each for each in self._all if each.process.poll() is not None]

    def _start(self, rank: int, module: str) -> _Follower:
        (commands, their_commands), (link, their_link) = Pipe(), socket.socketpair()
        descriptors = (their_commands.fileno(), their_link.fileno(), self.shared_memory)
        with their_commands, their_link:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, (rank, os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for rank 0.
            )
        return _Follower(rank, process, commands, RankLink(link))

    async def _serve_link(self, follower: _Follower) -> None:
        await follower.link.run()
        raise await asyncio.to_thread(self._failure_of, follower)

    async def _ping(self, follower: _Follower) -> None:
        # Count checks instead of reading the clock, so that time spent suspended is not a hang.
        silent_s = 0.0

        def on_pong() -> None:
            nonlocal silent_s
            silent_s = 0.0

        follower.link.handlers["pong"] = on_pong
        while silent_s < HUNG_AFTER_S:
            follower.link.notify("ping")
            silent_s += _CHECK_EVERY_S
            await asyncio.sleep(_CHECK_EVERY_S)
        raise RankLost(f"Rank {follower.rank} has not answered for {HUNG_AFTER_S:g} s.")

    def _failure_of(self, follower: _Follower) -> RankLost:
        """Describe a follower that has closed its connections. It may have sent the reason."""
        with contextlib.suppress(EOFError, OSError):
            while follower.commands.poll():
                if isinstance(error := follower.commands.recv(), StartupError):
                    return RankLost(f"Rank {follower.rank}: {error}")
        with contextlib.suppress(subprocess.TimeoutExpired):
            follower.process.wait(1)
        return RankLost(f"Rank {follower.rank} exited with status {follower.process.returncode}.")
