"""`phasesplit router --frontends N`: starts the scheduler and the front ends, and restarts them."""

import asyncio
import contextlib
import json
import logging
import os
import pickle
import socket
import sys
import tempfile
from dataclasses import replace

from phasesplit.core.errors import StartupError
from phasesplit.model import source
from phasesplit.rpc.credentials import CallerAccess, WorkerAccess
from phasesplit_app.cli.servers import router_child
from phasesplit_app.cli.servers.router_child import SCHEDULER, ChildSpec
from router.link.framing import FOLDER_PREFIX, socket_in
from router.settings import RouterSettings
from router.shared_ports import PortReservation
from router.workers.discovery import DiscoveryState, WorkerSources

_HUNG_AFTER_S = 10
_RETRY_AFTER_S = 1.0
_EXIT_TIMEOUT_S = 5.0
_MAX_HEARTBEAT_BYTES = 16 << 20
"""A heartbeat lists the workers' addresses, which may exceed asyncio's default of 64 KiB."""

_log = logging.getLogger("router.processes")


class RouterProcesses:
    """Used as a `Router` is, while the work is done by child processes."""

    def __init__(
        self,
        model: str,
        settings: RouterSettings,
        workers: WorkerSources,
        drain_timeout_s: float,
    ) -> None:
        folder = str(source.locate(model))
        self._reservation = PortReservation(settings.host, settings.ports)
        self.ports = self._reservation.ports
        self._folder = tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX)
        settings, path = replace(settings, ports=self.ports), socket_in(self._folder.name)

        def child(name: str, own: RouterSettings) -> _Child:
            return _Child(ChildSpec(name, folder, model, own, path, drain_timeout_s, workers))

        # Each gets only the keys that it needs.
        self._front_ends = [
            child(f"frontend-{index}", replace(settings, workers=WorkerAccess()))
            for index in range(settings.frontends)
        ]
        scheduler = child(SCHEDULER, replace(settings, callers=CallerAccess()))
        self._children = [scheduler, *self._front_ends]

    async def run(self) -> None:
        """Keep the children running until cancelled. Raises StartupError if one cannot start."""
        tasks = [asyncio.create_task(child.supervise()) for child in self._children]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
            self._reservation.close()
            self._folder.cleanup()

    async def wait_until_ready(self) -> None:
        for child in self._children:
            await child.has_been_ready.wait()

    def set_keys(self, callers: CallerAccess) -> None:
        for child in self._front_ends:
            child.set_keys(callers)

    async def finish_requests(self, timeout_s: float) -> None:
        """The children already know the timeout. The scheduler is still restarted meanwhile."""
        await asyncio.gather(*(child.finish_requests() for child in self._front_ends))


class _Child:
    def __init__(self, spec: ChildSpec) -> None:
        self.has_been_ready = asyncio.Event()
        self._spec = spec
        self._process: asyncio.subprocess.Process | None = None
        self._is_ready = self._is_stopping = False

    def set_keys(self, callers: CallerAccess) -> None:
        """They follow the child's next heartbeat, and a restarted child begins with them."""
        self._spec = replace(self._spec, settings=replace(self._spec.settings, callers=callers))

    async def supervise(self) -> None:
        while not self._is_stopping:
            problem = await self._run_once()
            if not self.has_been_ready.is_set():
                raise StartupError(problem)
            if not self._is_stopping:
                _log.warning("%s Restarting it.", problem)
                await asyncio.sleep(0 if self._is_ready else _RETRY_AFTER_S)

    async def finish_requests(self) -> None:
        self._is_stopping = True
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def _run_once(self) -> str:
        """Run one process to its end, and return why it ended."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_HEARTBEAT_BYTES)
        self._is_ready = False
        with theirs:
            process = self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", router_child.__name__, self._spec.name),
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for this process, which stops them in order.
            )
        try:
            writer.write(pickle.dumps(self._spec))
            problem = await self._follow(reader, writer, process)
        finally:
            writer.close()  # That tells it to exit.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_TIMEOUT_S if self._is_ready else 0.5):
                    await process.wait()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            status = await process.wait()
        return problem or f"{self._spec.name} exited with status {status}."

    async def _follow(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        process: asyncio.subprocess.Process,
    ) -> str:
        """Read heartbeats until they end. Return the reason, if it is known."""
        name, silent_s = self._spec.name, None  # Loading may take any time.
        sent_callers = self._spec.settings.callers
        # Count one-second waits, so that a pause of this process is not mistaken for a hang.
        while silent_s != _HUNG_AFTER_S:
            try:
                async with asyncio.timeout(1):
                    line = await reader.readline()
            except TimeoutError:
                silent_s = None if silent_s is None else silent_s + 1
                continue
            except ConnectionError:
                return ""
            if not line.endswith(b"\n"):
                return ""
            news, silent_s = json.loads(line), 0
            if (callers := self._spec.settings.callers) is not sent_callers:
                sent_callers, data = callers, pickle.dumps(callers)
                writer.write(b"%d\n%b" % (len(data), data))
            if error := news.get("error"):
                return str(error)
            self._record(news["is_ready"], DiscoveryState(**news["discovered"]))
        process.kill()
        return f"{name} has not answered for {_HUNG_AFTER_S} s."

    def _record(self, is_ready: bool, discovered: DiscoveryState) -> None:
        if is_ready and not self._is_ready:
            self._is_ready = True
            if self.has_been_ready.is_set():
                _log.warning("%s is up again", self._spec.name)
            self.has_been_ready.set()
        self._spec = replace(self._spec, discovered=discovered)  # For a restarted scheduler.
