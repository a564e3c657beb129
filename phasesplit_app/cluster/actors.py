"""The worker, the router and its front ends as Ray actors.

Ray restarts a dead actor with only its constructor's state. `ensure_started` is idempotent, so the
same call starts the service the first time and after each restart.
"""

import asyncio
import logging
import os
import socket
import tempfile
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import ray

from phasesplit import Reply
from phasesplit.core.host.machine import collect_rarely, tune_for_many_streams
from phasesplit.rpc.channels import join_address
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.resources import NICENESS_VARIABLE, ActorResources
from phasesplit_app.first_request import send_first_request
from phasesplit_app.logs import configure_logging
from router.link.framing import FOLDER_PREFIX, socket_in
from router.scheduling.worker_state import Role
from router.settings import Ports
from router.shared_ports import PortReservation
from router.workers.pools import PoolControl, PoolPlan
from router.workers.spec import State, WorkerSpec

if TYPE_CHECKING:
    from router.link.server import SchedulerServer
    from router.server import FrontEndServer, Router

_log = logging.getLogger(__name__)


class Endpoints(NamedTuple):
    """Where the router listens. The first start chooses them, and a restart keeps them."""

    ports: Ports
    socket_folder: str = ""
    """With front ends: the private folder of their link to the scheduler."""


class Node(NamedTuple):
    id: str
    ip: str
    description: str
    """For messages."""


@dataclass(frozen=True)
class RouterState:
    """What the router reports to the deployment on each `sync`."""

    states: Mapping[str, State]
    """Each worker's state, by name."""
    plan: PoolPlan | None
    """What the pools should be. None during start-up."""


class _Actor:
    def __init__(self, config: ActorConfig) -> None:
        configure_logging(config.log_level)
        collect_rarely()
        self._config = config
        _warn_if_deprioritized()

    async def node(self) -> Node:
        ip, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        return Node(node_id, ip, f"{socket.gethostname()} ({ip}, node {node_id[:8]})")

    def _run_in_background(self, service: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await service
            except asyncio.CancelledError:
                raise
            except BaseException:  # A panic in a Rust library is not an Exception.
                _log.exception("The service failed")
                # Exit so that Ray restarts the actor, instead of leaving it looking healthy.
                os._exit(1)

        self._task = asyncio.create_task(run())


class WorkerActor(_Actor):
    """Rank 0. It holds the resources of all ranks, so Ray places and restarts them as one."""

    _address = ""

    async def address(self) -> str:
        """Return the worker's address, or "" if Ray has restarted the actor since it started."""
        return self._address

    async def ensure_started(self, hub_token: str | None) -> str:
        """Load the model and start serving, unless already done. Return the worker's address."""
        if not self._address:
            # Imported here, so that only workers load torch.
            from phasesplit_app.worker import Worker, start_engine

            _use_hub_token(hub_token)
            config, host = self._config, (await self.node()).ip
            engine = start_engine(config.model, config.engine)
            worker = Worker(engine, host, 0, config.router.workers, config.engine.kv_transport)
            self._run_in_background(worker.run_or_exit())
            self._address = join_address(host, worker.port)
        return self._address


class RouterActor(_Actor):
    """The whole router or, with `--frontends`, only its scheduler."""

    _router: "Router | SchedulerServer | None" = None

    async def set_keys(self, callers: CallerAccess) -> None:
        """Not for a scheduler, which has no keys."""
        if self._router:
            self._whole.set_keys(callers)

    async def ensure_started(
        self, hub_token: str | None, endpoints: Endpoints, max_ranks: int, callers: CallerAccess
    ) -> Endpoints:
        """Start the router, unless already done. Return where it listens."""
        if self._router is None:
            _use_hub_token(hub_token)
            # The keys may have been reloaded since the constructor's arguments were fixed.
            settings = replace(self._config.router, callers=callers)
            config = self._config = replace(self._config, router=settings)
            start = self._start_scheduler if config.router.frontends else self._start_router
            self._router, self._endpoints = start(endpoints)
            service, ranks = self._router.service, {role: config.ranks_of(role) for role in Role}
            service.pools = self._pools = PoolControl(
                service.dispatcher.cluster, config.autoscale, ranks, max_ranks, time.monotonic()
            )
            tune_for_many_streams()
            self._run_in_background(self._router.run())
        return self._endpoints

    def _start_router(self, endpoints: Endpoints) -> tuple["Router", Endpoints]:
        from router.server import Router

        config = self._config
        settings = replace(config.router, ports=endpoints.ports)
        self._whole = router = Router(config.model, settings, config.model_name)
        return router, Endpoints(router.ports)

    def _start_scheduler(self, endpoints: Endpoints) -> tuple["SchedulerServer", Endpoints]:
        from router.link.server import SchedulerServer

        config, (ports, folder) = self._config, endpoints
        self._reservation = PortReservation(config.router.host, ports, is_restart=bool(folder))
        folder = folder or tempfile.mkdtemp(prefix=FOLDER_PREFIX)
        scheduler = SchedulerServer(
            config.model, config.router, config.model_name, socket_in(folder)
        )
        return scheduler, Endpoints(self._reservation.ports, folder)

    async def sync(self, specs: Sequence[WorkerSpec], plan: PoolPlan | None) -> RouterState | None:
        """Give the router the full list of workers and the plan in force, and return its state.

        Returns None if the router is not running, which means that Ray has restarted the actor.
        """
        if self._router is None:
            return None
        registry = self._router.registry
        await registry.update(specs)
        states = {name: link.state for name, link in registry.connections.items()}
        return RouterState(states, self._pools.sync(plan))

    async def wait_until_ready(self) -> None:
        assert self._router
        await self._router.wait_until_ready()

    async def first_request(self) -> tuple[str, Reply]:
        """Not for a scheduler, which has no API of its own."""
        return await send_first_request(self._whole.front_end.grpc_api)

    async def finish_requests(self, timeout_s: float) -> None:
        if self._router:
            await self._router.finish_requests(timeout_s)


class FrontEndActor(_Actor):
    _server: "FrontEndServer | None" = None

    async def is_started(self) -> bool:
        return self._server is not None

    async def set_keys(self, callers: CallerAccess) -> None:
        if self._server:
            self._server.set_keys(callers)

    async def ensure_started(
        self, hub_token: str | None, name: str, endpoints: Endpoints, callers: CallerAccess
    ) -> None:
        if self._server is None:
            from router.server import FrontEndServer

            _use_hub_token(hub_token)
            config, path = self._config, socket_in(endpoints.socket_folder)
            settings = replace(config.router, ports=endpoints.ports, callers=callers)
            self._server = FrontEndServer(config.model, settings, config.model_name, name, path)
            tune_for_many_streams()
            self._run_in_background(self._server.run())

    async def wait_until_ready(self) -> None:
        assert self._server
        await self._server.wait_until_ready()

    async def first_request(self) -> tuple[str, Reply]:
        assert self._server
        return await send_first_request(self._server.front_end.grpc_api)

    async def finish_requests(self, timeout_s: float) -> None:
        if self._server:
            await self._server.finish_requests(timeout_s)


def spawn(actor: type[_Actor], resources: ActorResources, config: ActorConfig) -> Any:
    """Create an actor that Ray restarts without limit, and return its handle."""
    engine = replace(config.engine, device=resources.device, memory_share=resources.memory_share)
    needs = {"num_cpus": resources.cpus, "num_gpus": resources.gpus}
    environment = {"env_vars": dict(config.environment)} if config.environment else None
    remote: Any = ray.remote(actor)
    remote = remote.options(
        **needs, resources=dict(resources.custom), max_restarts=-1, runtime_env=environment
    )
    return remote.remote(replace(config, engine=engine))


def _use_hub_token(token: str | None) -> None:
    if token:
        os.environ["HF_TOKEN"] = token


def _warn_if_deprioritized() -> None:
    """Ray's default is nice 15, which a process may not undo. Any busy process then starves it."""
    process = psutil.Process()
    raylet = process.parent()
    if raylet and process.nice() > raylet.nice():
        _log.warning(
            "Ray runs this process at nice %d, so other processes on %s can starve it. "
            "Start Ray there with %s=0.",
            *(process.nice(), socket.gethostname(), NICENESS_VARIABLE),
        )
