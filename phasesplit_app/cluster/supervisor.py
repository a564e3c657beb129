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
from phasesplit_app.cluster.actors import Node, WorkerActor, spawn
from phasesplit_app.cluster.placement import ActorPlacement
from phasesplit_app.cluster.resources import ActorResources
from router.scheduling.worker_state import Role
from router.workers.spec import State, WorkerSpec

Result = TypeVar("Result")

_POLL_INTERVAL_S = 1.0
_RETRY_AFTER_S = 15.0
_HUNG_AFTER_S = 10
# Ray needs a few seconds to start a process even on a free node, so report no shortage before this.
_PROCESS_START_S = 8.0
_NO_NODE_AFTER_S = 20.0
"""Ray's autoscaler has begun to add a node by then, if it is going to."""

_log = logging.getLogger(__name__)


class WorkerSupervisor:
    """Runs a task that supervises one worker, and publishes the worker's condition in `spec`."""

    def __init__(
        self,
        placement: ActorPlacement,
        config: ActorConfig,
        name: str,
        role: Role,
        resources: ActorResources | None = None,
    ) -> None:
        """`resources` are those of the worker that this one replaces, if any."""
        self.spec = WorkerSpec(name, role, address="")
        self._placement = placement
        self._config = config.for_pool(role)
        self.resources = resources
        self.lacks_node = False
        """It has waited a while for a node with room, and none is coming."""
        self.task = asyncio.create_task(self._supervise())

    def set_leaving(self, leaving: bool, makes_room: bool = False) -> None:
        self.spec = replace(self.spec, leaving=leaving, makes_room=makes_room)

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
        if self.resources is None:
            ranks = self._config.engine.tensor_parallel
            request = self._placement.worker_resources(self.spec.role, ranks)
            self.resources = await self._wait_for_node(request, quiet_s=0)
        actor = spawn(WorkerActor, self.resources, self._config)
        try:
            node = await self._wait_for_process(actor.node.remote())
            self.spec = replace(self.spec, detail=f"loading on {node}", failed=False)
            while True:
                try:
                    # Loading may take any time, so only a started worker is checked for hangs.
                    if self.spec.address:
                        ping = restart_if_hung(self.spec.name, actor, actor.address.remote())
                        if not await translate_errors(node, ping):
                            raise ActorDied
                    else:
                        call = actor.ensure_started.remote(await self._config.hub_token())
                        address = await translate_errors(node, call)
                        self.spec = replace(self.spec, address=address, detail="", drained=False)
                except ActorDied:
                    if not self.spec.address:
                        raise
                    self.spec = replace(self.spec, address="", detail="restarting")
                    call = actor.node.options(max_task_retries=-1).remote()
                    node = await self._wait_for_process(call)
                await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            ray.kill(actor)
            self._placement.occupied.pop(self.spec.name, None)

    async def _wait_for_process(self, call: Awaitable[Node]) -> str:
        """Wait until Ray has started the actor's process, and return a description of its node."""
        assert self.resources
        occupied, name = self._placement.occupied, self.spec.name
        occupied.pop(name, None)
        node = await self._wait_for_node(translate_errors("its node", call), _PROCESS_START_S)
        occupied[name] = node.id, self.resources
        return node.description

    async def _wait_for_node(self, call: Awaitable[Result], quiet_s: float) -> Result:
        """Await a call that needs a node. After `quiet_s`, publish why it is still pending."""
        timeout_s, role = self._config.startup_timeout_s, self.spec.role
        began_s = time.monotonic()
        waiting = asyncio.ensure_future(call)
        try:
            await asyncio.wait([waiting], timeout=quiet_s or _POLL_INTERVAL_S)
            while not waiting.done():
                explain = self._placement.explain_wait
                why, no_node_expected = await asyncio.to_thread(explain, role, self.resources)
                waited_s = time.monotonic() - began_s
                self.lacks_node = no_node_expected and waited_s >= min(_NO_NODE_AFTER_S, timeout_s)
                if waited_s >= timeout_s:
                    raise StartupError(
                        f"found no place in {timeout_s:g} s: {why}. "
                        "Add such a node, ask for fewer workers, or raise --startup-timeout."
                    )
                self.spec = replace(self.spec, detail=why, failed=False)
                await asyncio.wait([waiting], timeout=_POLL_INTERVAL_S)
            self.lacks_node = False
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
