"""The worker and the router as Ray actors.

`ensure_started` is safe to repeat, and brings back an actor that Ray has restarted.
"""

import asyncio
import logging
import os
from collections.abc import Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from phasesplit.engine.settings import EngineSettings
from phasesplit.rpc.channels import join_address
from phasesplit_app.cluster.seats import Seat
from phasesplit_app.logs import configure_logging
from router.ledger import Role
from router.settings import RouterSettings

if TYPE_CHECKING:
    from router.server import Router

_log = logging.getLogger(__name__)


class WorkerActor:
    def __init__(self, model: str, settings: EngineSettings) -> None:
        configure_logging()
        self._model = model
        self._settings = settings
        self._address = ""

    async def ensure_started(self) -> str:
        """Return the address at which the worker listens."""
        if not self._address:
            # Imported here, so that only workers load torch.
            from phasesplit.engine.loading import load_engine
            from phasesplit_app.worker import Worker

            worker = Worker(load_engine(self._model, self._settings), "127.0.0.1", 0)
            self._task = asyncio.create_task(_exit_after(worker.run()))
            self._address = join_address("127.0.0.1", worker.port)
        return self._address


class RouterActor:
    def __init__(self, model: str, name: str, settings: RouterSettings) -> None:
        configure_logging()
        self._arguments = (model, settings, name)
        self._router: Router | None = None

    async def ensure_started(self) -> int:
        """Return the port on which the router listens."""
        return self._started().port

    async def set_worker(self, name: str, role: Role, address: str) -> None:
        links = self._started().links
        if name not in links.members or links.members[name].address != address:
            await links.set_worker(name, role, address)

    async def wait_until_ready(self) -> None:
        await self._started().wait_until_ready()

    def _started(self) -> "Router":
        if self._router is None:
            from router.server import Router

            self._router = Router(*self._arguments)
            self._task = asyncio.create_task(_exit_after(self._router.run()))
        return self._router


def spawn_worker(seat: Seat, model: str, engine: EngineSettings) -> Any:
    settings = replace(engine, device=seat.device, memory_share=seat.memory_share)
    return spawn(WorkerActor, seat, model, settings)


def spawn(actor: type, seat: Seat, *arguments: object) -> Any:
    needs = {"num_cpus": seat.cpus, "num_gpus": seat.gpus, "resources": dict(seat.labels)}
    return ray.remote(actor).options(**needs, max_restarts=-1).remote(*arguments)


async def _exit_after(service: Coroutine[Any, Any, None]) -> None:
    """A service that has stopped must not live on as an actor that seems healthy."""
    try:
        await service
    except Exception:
        _log.exception("The service failed")
        os._exit(1)
