"""Keeps the actors of `--frontends` running. They share a node with the scheduler."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError

from phasesplit.core.errors import StartupError, first_line
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.actors import Endpoints, FrontEndActor, spawn
from phasesplit_app.cluster.resources import ActorResources
from phasesplit_app.cluster.supervisor import restart_if_hung, translate_errors

_POLL_INTERVAL_S = 0.5

_log = logging.getLogger(__name__)


class FrontEndActors:
    """There are none unless `--frontends` was given."""

    def __init__(
        self, resources: ActorResources, config: ActorConfig, announce: Callable[[str], None]
    ) -> None:
        # Front ends never call a worker, so they do not get the cluster secret.
        config = replace(config, router=replace(config.router, workers=WorkerAccess()))
        names = (f"frontend-{index}" for index in range(config.router.frontends))
        self.actors = {name: spawn(FrontEndActor, resources, config) for name in names}
        self.callers = config.router.callers
        """The latest keys. Each actor gets them at its next poll."""
        self._config = config
        self._announce = announce
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, endpoints: Endpoints, node: str) -> None:
        """Wait until all are listening. From then on, each is started again whenever it dies."""

        async def start_one(name: str, actor: Any) -> None:
            try:
                await translate_errors(node, self._ensure_started(name, actor, endpoints))
            except StartupError as error:
                raise StartupError(f"{name} {error}") from None
            self._announce(f"{name} is up")
            self._tasks.append(asyncio.create_task(self._supervise(name, actor, endpoints)))

        await asyncio.gather(*(start_one(name, actor) for name, actor in self.actors.items()))

    async def wait_until_ready(self) -> None:
        for name, actor in self.actors.items():
            await translate_errors(name, actor.wait_until_ready.remote())

    async def finish_requests(self, timeout_s: float) -> None:
        for task in self._tasks:
            task.cancel()  # One that is started now would take new calls.
        for call in [actor.finish_requests.remote(timeout_s) for actor in self.actors.values()]:
            with contextlib.suppress(RayError):  # A dead one has no requests.
                await call

    def raise_if_failed(self) -> None:
        """Raise the exception that ended a supervising task, if any. Only a bug causes one."""
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()

    async def _ensure_started(self, name: str, actor: Any, endpoints: Endpoints) -> None:
        await actor.ensure_started.remote(
            await self._config.hub_token(), name, endpoints, self.callers
        )

    async def _supervise(self, name: str, actor: Any, endpoints: Endpoints) -> None:
        last_error, sent_callers = "", None
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            try:
                if not await restart_if_hung(name, actor, actor.is_started.remote()):
                    await self._ensure_started(name, actor, endpoints)
                    _log.warning("%s is up again", name)
                    last_error = ""
                if (callers := self.callers) is not sent_callers:
                    await restart_if_hung(name, actor, actor.set_keys.remote(callers))
                    sent_callers = callers
            except RayError as error:  # Ray is restarting it, or it failed to start.
                if (cause := getattr(error, "cause", None)) and first_line(cause) != last_error:
                    _log.warning("%s cannot start: %s", name, last_error := first_line(cause))
