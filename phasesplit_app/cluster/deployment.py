"""Manages the actors of one server: starts them, resizes the pools and updates the router."""

import asyncio
import itertools
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from ray.exceptions import RayError

from phasesplit import Reply
from phasesplit.core.errors import StartupError, first_line
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.actors import Endpoints, RouterActor, RouterState, spawn
from phasesplit_app.cluster.front_ends import FrontEndActors
from phasesplit_app.cluster.placement import ActorPlacement
from phasesplit_app.cluster.supervisor import WorkerSupervisor, restart_if_hung, translate_errors
from router.scheduling.cluster_state import Role
from router.workers.spec import State

_TICK_S = 0.25
_ROUTER_TIMEOUT_S = 60.0
_CONNECT_TIMEOUT_S = 30.0


class Deployment:
    """A reconciliation loop, in the `serve` process. Ray kills the actors when that process ends.

    Each tick sends the router the full list of workers, and reads back their states and any new
    pool sizes. So a restarted router or worker needs no special recovery path.
    """

    def __init__(
        self, placement: ActorPlacement, config: ActorConfig, log: Callable[[str], None]
    ) -> None:
        self._placement = placement
        self._log = log
        # This copy goes to the workers and to a scheduler, which do not need the API keys.
        self._config = replace(config, router=replace(config.router, callers=CallerAccess()))
        resources, has_front_ends = placement.router_resources, bool(config.router.frontends)
        self._router = spawn(RouterActor, resources, self._config if has_front_ends else config)
        self._router_name = "scheduler" if has_front_ends else "router"
        self._front_ends = FrontEndActors(resources, config, log)
        self._endpoints = Endpoints(config.router.ports)
        self._sizes: Mapping[Role, int] = {}
        self._workers: dict[str, WorkerSupervisor] = {}
        self._numbers = {role: itertools.count() for role in Role}
        self._last_logged: dict[str, str] = {}
        self._serving = False
        self._applied_request_id = ""

    async def start(self, sizes: Mapping[Role, int]) -> dict[str, str]:
        """Wait until every actor is up, and return the addresses for callers."""
        self._resize(sizes, {})
        router = asyncio.create_task(self._start_router())
        try:
            while not (router.done() and router.result() and self._all_started()):
                await asyncio.sleep(_TICK_S)
                self._log_changes()
                if router.done() and router.result():
                    # Sync during start-up too, so that `phasesplit status` shows pending workers.
                    await translate_errors("the head node", self._sync_router())
                for name, worker in self._workers.items():
                    if worker.spec.failed:
                        raise StartupError(f"{name} {worker.spec.detail}")
        finally:
            router.cancel()
        return router.result()

    async def first_request(self) -> tuple[str, Reply]:
        """Wait until the router has connected to every worker, and send one test request."""
        deadline_s = time.monotonic() + _CONNECT_TIMEOUT_S
        while "connecting" in (await self._sync_router()).states.values():
            if time.monotonic() > deadline_s:
                raise StartupError(
                    "The router cannot reach every worker; the lines above say why. "
                    "Check the firewall between the nodes, and the workers' certificate."
                )
            await asyncio.sleep(0.05)
        await translate_errors("the router", self._router.wait_until_ready.remote())
        await self._front_ends.wait_until_ready()
        actor = next(iter(self._front_ends.actors.values()), self._router)
        first: tuple[str, Reply] = await translate_errors(
            "the router", actor.first_request.remote()
        )
        self._serving = True
        return first

    async def supervise(self) -> None:
        """Run the reconciliation loop until cancelled, or until the router is lost for good."""
        last_sync_s, last_error = time.monotonic(), ""
        while time.monotonic() - last_sync_s < _ROUTER_TIMEOUT_S:
            await asyncio.sleep(_TICK_S)
            self._log_changes()
            self._front_ends.raise_if_failed()
            try:
                async with asyncio.timeout(_ROUTER_TIMEOUT_S):
                    router_state = await self._sync_router()
            except (RayError, TimeoutError) as error:
                last_error = first_line(getattr(error, "cause", None) or error)
                continue  # Ray is restarting the router.
            last_sync_s = time.monotonic()
            if router_state.requested_sizes is not None:
                self._resize(router_state.requested_sizes, router_state.states)
                self._applied_request_id = router_state.request_id
            self._remove_drained(router_state.states)
        raise StartupError(f"The router has not answered for {_ROUTER_TIMEOUT_S:g} s: {last_error}")

    async def finish_requests(self, timeout_s: float) -> None:
        if self._serving and self._front_ends.actors:
            await self._front_ends.finish_requests(timeout_s)
        elif self._serving:
            await self._router.finish_requests.remote(timeout_s)

    def close(self) -> None:
        """Remove the folder of the front ends' link, if it is on this machine."""
        if folder := self._endpoints.socket_folder:
            shutil.rmtree(folder, ignore_errors=True)

    async def _start_router(self) -> dict[str, str]:
        try:
            ip, node = await translate_errors("the head node", self._router.node.remote())
            call = self._router.ensure_started.remote(self._endpoints)
            endpoints: Endpoints = await translate_errors(node, call)
        except StartupError as error:
            raise StartupError(f"{self._router_name} {error}") from None
        self._endpoints = endpoints
        self._log(f"{self._router_name} is up")
        await self._front_ends.start(endpoints, node)
        host = self._config.router.host
        return endpoints.ports.on(ip if host in ("0.0.0.0", "::") else host)

    async def _sync_router(self) -> RouterState:
        """Send the router the list of workers, first starting it again if Ray has restarted it."""
        specs = [worker.spec for worker in self._workers.values()]
        sizes = self._sizes if self._serving else None
        args = (specs, sizes, self._placement.max_ranks, self._applied_request_id)
        name, router = self._router_name, self._router
        while not (state := await restart_if_hung(name, router, router.sync.remote(*args))):
            await router.ensure_started.remote(self._endpoints)
            self._log(f"{name} is up again")
        for spec in specs:
            self._workers[spec.name].record_drain_state(spec.address, state.states[spec.name])
        return cast(RouterState, state)

    def _all_started(self) -> bool:
        return all(worker.spec.address for worker in self._workers.values())

    def _resize(self, sizes: Mapping[Role, int], states: Mapping[str, State]) -> None:
        """Bring each pool to its size: mark surplus or unhealthy workers, and start new ones."""
        self._sizes = sizes
        for role, size in sizes.items():
            pool = [name for name, worker in self._workers.items() if worker.spec.role == role]
            healthy = [name for name in pool if states[name] in ("ready", "starting", "connecting")]
            # Prefer to keep ready workers, and among those the oldest.
            kept = sorted(healthy, key=lambda name: states[name] != "ready")[:size]
            for name in pool:
                self._workers[name].set_leaving(name not in kept)
            for number in itertools.islice(self._numbers[role], size - len(kept)):
                name = f"{role}-{number}"
                self._workers[name] = WorkerSupervisor(name, role, self._placement, self._config)

    def _remove_drained(self, states: Mapping[str, State]) -> None:
        """Stop each worker that is marked as leaving, once it has no requests left."""
        for name, state in states.items():
            if self._workers[name].spec.leaving and state not in ("ready", "draining"):
                self._workers.pop(name).task.cancel()
                self._last_logged.pop(name, None)
                self._log(f"{name} has left")

    def _log_changes(self) -> None:
        for name, worker in self._workers.items():
            if worker.task.done():
                worker.task.result()  # The task ends only through a bug. Raise its exception.
            spec = worker.spec
            line = f"{name} is up" if spec.address else f"{name}: {spec.detail}"
            if (spec.address or spec.detail) and line != self._last_logged.get(name):
                self._last_logged[name] = line
                if self._serving or not spec.failed:
                    self._log(line)
