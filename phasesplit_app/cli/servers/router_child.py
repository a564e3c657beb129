"""A child process of `phasesplit router --frontends N`: the scheduler, or one front end.

Its standard input is a socket to its parent. It reads a `ChildSpec` from that, writes a line of
JSON to it as a heartbeat, and exits when it closes. SIGTERM lets its requests finish first.
A front end also reads reloaded keys from it: a line with a length, and then a pickle.
"""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import socket
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from phasesplit.core.errors import StartupError
from phasesplit.core.host.machine import tune_for_many_streams
from phasesplit_app.logs import configure_logging
from router.event_loop import use_uvloop
from router.settings import RouterSettings
from router.workers.discovery import DiscoveryState, WorkerDiscovery, WorkerSources

if TYPE_CHECKING:
    from router.link.server import SchedulerServer
    from router.server import FrontEndServer

SCHEDULER = "scheduler"
_HEARTBEAT_S = 0.25


@dataclass(frozen=True)
class ChildSpec:
    """It holds keys, so it is not passed on the command line."""

    name: str
    model: str
    """A folder, so that a restart needs no hub."""
    model_name: str
    settings: RouterSettings
    socket_path: str
    drain_timeout_s: float
    workers: WorkerSources
    discovered: DiscoveryState = field(default_factory=DiscoveryState)


async def _load(
    spec: ChildSpec,
) -> tuple["SchedulerServer | FrontEndServer", WorkerDiscovery | None]:
    """The scheduler imports neither API nor tokenizer, so that it restarts quickly."""
    common = (spec.model, spec.settings, spec.model_name)
    if spec.name == SCHEDULER:
        from router.link.server import SchedulerServer

        scheduler = SchedulerServer(*common, spec.socket_path)
        discovery = WorkerDiscovery(scheduler.registry, spec.workers, spec.discovered)
        await discovery.update()
        return scheduler, discovery
    from router.server import FrontEndServer

    return FrontEndServer(*common, spec.name, spec.socket_path), None


async def _serve(spec: ChildSpec, parent: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=parent)

    def tell(**news: object) -> None:
        writer.write(json.dumps(news).encode() + b"\n")

    async def finish_on_sigterm() -> None:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        await terminated.wait()
        await server.finish_requests(spec.drain_timeout_s)

    async def follow_parent() -> None:
        with contextlib.suppress(asyncio.IncompleteReadError):
            while length := await reader.readline():
                callers = pickle.loads(await reader.readexactly(int(length)))
                cast("FrontEndServer", server).set_keys(callers)

    async def send_heartbeats() -> None:
        while True:
            if ready.done():
                ready.result()
            tell(is_ready=ready.done(), discovered=vars(discovery.state) if discovery else {})
            await asyncio.sleep(_HEARTBEAT_S)

    try:
        server, discovery = await _load(spec)
        tune_for_many_streams()
        ready = asyncio.create_task(server.wait_until_ready())
        jobs = (server.run(), finish_on_sigterm(), send_heartbeats(), follow_parent())
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(job) for job in jobs]
        if discovery:
            tasks.append(asyncio.create_task(discovery.run()))
        try:
            with contextlib.suppress(ConnectionError):  # The parent has gone.
                await next(asyncio.as_completed(tasks))
        finally:
            for task in (ready, *tasks):
                task.cancel()
            await asyncio.gather(ready, *tasks, return_exceptions=True)
    except StartupError as error:
        tell(error=str(error))
        writer.close()
        await writer.wait_closed()


def main() -> None:
    configure_logging()
    use_uvloop()
    parent = socket.socket(fileno=os.dup(0))
    with parent.makefile("rb") as file:
        spec: ChildSpec = pickle.load(file)  # Only the parent has the other end.
    asyncio.run(_serve(spec, parent))


if __name__ == "__main__":
    main()
