"""Keeps one worker running: schedules its actor, starts it, and starts it again after a crash."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from phasesplit.core.errors import StartupError, first_line
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.actors import WorkerActor, spawn
from phasesplit_app.cluster.placement import ActorPlacement
from phasesplit_app.cluster.resources import ActorResources
from router.scheduling.cluster_state import Role
from router.workers.spec import State, WorkerSpec

Result = TypeVar("Result")

_POLL_INTERVAL_S = 1.0
_RETRY_AFTER_S = 15.0
_HUNG_AFTER_S = 10
# Ray needs a few seconds to start a process even on a free node, so report no shortage before this.
_PROCESS_START_S = 8.0

_log = logging.getLogger(__name__)


class WorkerSupervisor:
    """Runs a task that supervises one worker, and publishes the worker's condition in `spec`."""

    def __init__(
        self, name: str, role: Role, placement: ActorPlacement, config: ActorConfig
    ) -> None:
        self.spec = WorkerSpec(name, role, address="")
        self._placement = placement
        self._config = config.for_pool(role)
        self._resources: ActorResources | None = None
        self.task = asyncio.create_task(self._supervise())

    def set_leaving(self, leaving: bool) -> None:
        self.spec = replace(self.spec, leaving=leaving)

    def record_drain_state(self, address: str, state: State) -> None:
        """Remember whether the worker is drained, so that a restarted router keeps it so."""
        if address == self.spec.address and state in ("ready", "draining", "drained"):
            self.spec = replace(self.spec, drained=state != "ready")

    async def _supervise(self) -> None:
        while True:
            try:
                await self._run_one_actor()
            except StartupError as error:
                self.spec = replace(self.spec, address="", detail=str(error), failed=True)
            await asyncio.sleep(_RETRY_AFTER_S)
            _log.warning("Retrying %s, which failed: %s", self.spec.name, self.spec.detail)

    async def _run_one_actor(self) -> None:
        """Create an actor and keep it serving. Raises StartupError if it cannot start."""
        if self._resources is None:
            ranks = self._config.engine.tensor_parallel
            request = self._placement.worker_resources(self.spec.role, ranks)
            self._resources = await self._wait_for_node(request, quiet_s=0)
        actor = spawn(WorkerActor, self._resources, self._config)
        try:
            placed = translate_errors("its node", actor.node.remote())
            _, node = await self._wait_for_node(placed, _PROCESS_START_S)
            self.spec = replace(self.spec, detail=f"loading on {node}", failed=False)
            while True:
                try:
                    # Loading may take any time, so only a started worker is checked for hangs.
                    if self.spec.address:
                        ping = restart_if_hung(self.spec.name, actor, actor.address.remote())
                        if not await translate_errors(node, ping):
                            raise ActorDied
                    else:
                        address = await translate_errors(node, actor.ensure_started.remote())
                        self.spec = replace(self.spec, address=address, detail="", drained=False)
                except ActorDied:
                    if not self.spec.address:
                        raise
                    _, node = await self._wait_for_restart(actor)
                await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            ray.kill(actor)

    async def _wait_for_restart(self, actor: Any) -> tuple[str, str]:
        self.spec = replace(self.spec, address="", detail="restarting")
        call: Awaitable[tuple[str, str]] = actor.node.options(max_task_retries=-1).remote()
        return await self._wait_for_node(translate_errors("its node", call), _PROCESS_START_S)

    async def _wait_for_node(self, call: Awaitable[Result], quiet_s: float) -> Result:
        """Await a call that needs a node. After `quiet_s`, publish why it is still pending."""
        timeout_s, role = self._config.startup_timeout_s, self.spec.role
        deadline_s = time.monotonic() + timeout_s
        waiting = asyncio.ensure_future(call)
        try:
            await asyncio.wait([waiting], timeout=quiet_s or _POLL_INTERVAL_S)
            while not waiting.done():
                why = await asyncio.to_thread(self._placement.pending_reason, role, self._resources)
                if time.monotonic() >= deadline_s:
                    raise StartupError(
                        f"found no place in {timeout_s:g} s: {why}. "
                        "Add such a node, ask for fewer workers, or raise --startup-timeout."
                    )
                self.spec = replace(self.spec, detail=why, failed=False)
                await asyncio.wait([waiting], timeout=_POLL_INTERVAL_S)
            return waiting.result()
        finally:
            waiting.cancel()


class ActorDied(StartupError):
    """The actor's process has exited. This is a start-up error only if it was still loading."""


async def restart_if_hung(name: str, actor: Any, call: Awaitable[Result]) -> Result:
    """Await a call to an actor. If it hangs, have Ray restart the actor, which fails the call."""
    answer = asyncio.ensure_future(call)
    try:
        # Count one-second waits, so that a pause of this process is not mistaken for a hang.
        for _ in range(_HUNG_AFTER_S):
            if (await asyncio.wait([answer], timeout=1))[0]:
                return answer.result()
        _log.warning("%s has not answered for %d s. Restarting it.", name, _HUNG_AFTER_S)
        ray.kill(actor, no_restart=False)
        return await answer
    finally:
        answer.cancel()


async def translate_errors(node: str, call: Awaitable[Result]) -> Result:
    """Await a call to an actor, and turn Ray's errors into short ones that name its node."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, StartupError):
            raise StartupError(f"on {node}: {error.cause}") from None
        _log.error("%s", error)
        raise StartupError(f"on {node}: {first_line(error.cause)}") from None
    except RayActorError as error:
        if getattr(error, "actor_init_failed", False):
            raise StartupError(f"cannot start on {node}: {error}") from None
        raise ActorDied(
            f"died while it was starting on {node}. The usual cause is too little memory: "
            "use a smaller model, fewer workers or a lower --kv-cache-tokens."
        ) from None
    except RayError as error:
        raise StartupError(f"cannot start on {node}: {first_line(error)}") from None
