"""Manages the actors of one server: starts them, resizes the pools and updates the router."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

from ray.exceptions import RayError

from phasesplit import Reply
from phasesplit.core.errors import StartupError, first_line
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.actors import Endpoints, RouterActor, RouterState, spawn
from phasesplit_app.cluster.front_ends import FrontEndActors
from phasesplit_app.cluster.placement import ActorPlacement
from phasesplit_app.cluster.pools import WorkerPools
from phasesplit_app.cluster.rolling_restart import RollingRestart
from phasesplit_app.cluster.supervisor import WorkerSupervisor, restart_if_hung, translate_errors
from router.scheduling.policies import POLICIES
from router.scheduling.worker_state import Role
from router.workers.pools import PoolPlan

_TICK_S = 0.25
_ROUTER_TIMEOUT_S = 60.0
_CONNECT_TIMEOUT_S = 30.0

_log = logging.getLogger(__name__)


class Deployment:
    """A reconciliation loop, in the `serve` process. Ray kills the actors when that process ends.

    Each tick sends the router the full list of workers, and reads back their states and the plan
    for the pools. So a restarted router or worker needs no special recovery path.
    """

    def __init__(
        self, placement: ActorPlacement, config: ActorConfig, show_progress: Callable[[str], None]
    ) -> None:
        self._placement = placement
        self._show_progress = show_progress
        # Workers and a scheduler need no API keys, and a whole router gets them when it starts.
        self._config = replace(config, router=replace(config.router, callers=CallerAccess()))
        resources, has_front_ends = placement.router_resources, bool(config.router.frontends)
        self._router = spawn(RouterActor, resources, self._config)
        self._callers = CallerAccess() if has_front_ends else config.router.callers
        """The latest keys for that actor."""
        self._sent_callers = self._callers
        self._router_name = "scheduler" if has_front_ends else "router"
        self._front_ends = FrontEndActors(resources, config, self._announce)
        self._endpoints = Endpoints(config.router.ports)
        self._plan = PoolPlan({}, {})
        self._pools = WorkerPools(
            partial(WorkerSupervisor, placement, self._config), self._announce
        )
        self._workers = self._pools.workers
        may_borrow = POLICIES[config.router.policy].allows_borrowing
        self._restart = RollingRestart(self._pools, self._has_room, may_borrow)
        self._serving = False

    async def start(self, sizes: Mapping[Role, int]) -> dict[str, str]:
        """Wait until every actor is up, and return the addresses for callers."""
        self._plan = PoolPlan(sizes, min_sizes=sizes)
        self._pools.resize(sizes)
        router = asyncio.create_task(self._start_router())
        try:
            while not (router.done() and router.result() and self._all_started()):
                await asyncio.sleep(_TICK_S)
                self._pools.log_changes(with_failures=False)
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
            self._pools.log_changes(with_failures=True)
            self._front_ends.raise_if_failed()
            try:
                async with asyncio.timeout(_ROUTER_TIMEOUT_S):
                    router_state = await self._sync_router()
            except (RayError, TimeoutError) as error:
                last_error = first_line(getattr(error, "cause", None) or error)
                continue  # Ray is restarting the router.
            last_sync_s = time.monotonic()
            self._reconcile(router_state)
        raise StartupError(f"The router has not answered for {_ROUTER_TIMEOUT_S:g} s: {last_error}")

    async def finish_requests(self, timeout_s: float) -> None:
        if self._serving and self._front_ends.actors:
            await self._front_ends.finish_requests(timeout_s)
        elif self._serving:
            await self._router.finish_requests.remote(timeout_s)

    def set_keys(self, callers: CallerAccess) -> None:
        """Note reloaded keys. The loops that supervise the actors pass them on."""
        if self._front_ends.actors:
            self._front_ends.callers = callers
        else:
            self._callers = callers

    def close(self) -> None:
        """Remove the folder of the front ends' link, if it is on this machine."""
        if folder := self._endpoints.socket_folder:
            shutil.rmtree(folder, ignore_errors=True)

    async def _start_router(self) -> dict[str, str]:
        try:
            _, ip, node = await translate_errors("the head node", self._router.node.remote())
            endpoints = await translate_errors(node, self._ensure_router_started())
        except StartupError as error:
            raise StartupError(f"{self._router_name} {error}") from None
        self._endpoints = endpoints
        self._announce(f"{self._router_name} is up")
        await self._front_ends.start(endpoints, node)
        host = self._config.router.host
        return endpoints.ports.on(ip if host in ("0.0.0.0", "::") else host)

    async def _ensure_router_started(self) -> Endpoints:
        arguments = (
            await self._config.hub_token(),
            self._endpoints,
            self._placement.max_ranks,
            self._callers,
        )
        return cast(Endpoints, await self._router.ensure_started.remote(*arguments))

    async def _sync_router(self) -> RouterState:
        """Send the router the list of workers, first starting it again if Ray has restarted it."""
        specs = [worker.spec for worker in self._workers.values()]
        args = (specs, self._plan if self._serving else None)
        name, router = self._router_name, self._router
        while not (state := await restart_if_hung(name, router, router.sync.remote(*args))):
            await self._ensure_router_started()
            _log.warning("%s is up again", name)
        if (callers := self._callers) is not self._sent_callers:
            await restart_if_hung(name, router, router.set_keys.remote(callers))
            self._sent_callers = callers
        for spec in specs:
            self._workers[spec.name].record_drain_state(spec.address, state.states[spec.name])
        return cast(RouterState, state)

    def _announce(self, line: str) -> None:
        """A change to an actor is progress during start-up, and a log line afterwards."""
        (_log.info if self._serving else self._show_progress)(line)

    def _all_started(self) -> bool:
        return all(worker.spec.address for worker in self._workers.values())

    def _reconcile(self, router_state: RouterState) -> None:
        applied, plan = self._plan, router_state.plan or self._plan
        self._pools.router_states = router_state.states
        if plan.restart.number != applied.restart.number:
            self._restart.begin(plan.restart)
        if plan.resizes != applied.resizes:
            self._restart.resize(plan.sizes)
        self._pools.remove_drained()
        self._restart.advance(time.monotonic())
        self._plan = replace(plan, restart=self._restart.progress)

    def _has_room(self, role: Role) -> bool:
        roles = [role, *(worker.spec.role for worker in self._workers.values())]
        return sum(map(self._config.ranks_of, roles)) <= self._placement.max_ranks
