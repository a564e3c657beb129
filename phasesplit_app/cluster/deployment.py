"""Starts the actors of one server, and keeps the router's list of workers current."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ray.exceptions import RayActorError, RayError, RayTaskError

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import EngineSettings
from phasesplit_app.cluster.actors import RouterActor, spawn, spawn_worker
from phasesplit_app.cluster.seats import Seat
from router.ledger import Role
from router.settings import RouterSettings

Result = TypeVar("Result")

_CHECK_EVERY_S = 1.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Worker:
    name: str
    role: Role
    actor: Any


class Deployment:
    def __init__(
        self,
        model: str,
        name: str,
        pools: Mapping[Role, int],
        seats: Sequence[Seat],
        engine: EngineSettings,
        router: RouterSettings,
    ) -> None:
        self._router = spawn(RouterActor, Seat("cpu"), model, name, router)
        names = [(f"{role}-{i}", role) for role, count in pools.items() for i in range(count)]
        self._workers = [
            _Worker(name, role, spawn_worker(seat, model, engine))
            for (name, role), seat in zip(names, seats, strict=True)
        ]

    async def start(self, on_ready: Callable[[str], None]) -> int:
        """Wait until the server can serve, and return its port."""

        async def started(name: str, actor: Any) -> Any:
            result = await _explained(name, actor.ensure_started.remote())
            on_ready(name)
            return result

        port, *addresses = await asyncio.gather(
            started("router", self._router),
            *(started(worker.name, worker.actor) for worker in self._workers),
        )
        for worker, address in zip(self._workers, addresses, strict=True):
            await self._router.set_worker.remote(worker.name, worker.role, address)
        await _explained("router", self._router.wait_until_ready.remote())
        return int(port)

    async def supervise(self) -> None:
        """Run until cancelled."""
        await asyncio.gather(*map(self._keep_known, self._workers))

    async def _keep_known(self, worker: _Worker) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            try:
                address = await worker.actor.ensure_started.remote()
                await self._router.set_worker.remote(worker.name, worker.role, address)
            except RayActorError:
                pass  # Ray is restarting it.
            except RayTaskError as error:
                _log.warning("%s cannot start again: %s", worker.name, error.cause)


async def _explained(name: str, call: Awaitable[Result]) -> Result:
    try:
        return await call
    except RayError as error:
        if isinstance(error, RayTaskError):
            if isinstance(error.cause, StartupError):
                raise StartupError(f"{name}: {error.cause}") from None
            raise
        raise StartupError(
            f"{name} died while it was starting. The usual cause is too little memory: "
            "use a smaller model, fewer workers or a lower --kv-cache-tokens."
        ) from None
