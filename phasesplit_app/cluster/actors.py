"""The worker, the router and its front ends as Ray actors.

Ray restarts a dead actor with only its constructor's state. `ensure_started` is idempotent, so the
same call starts the service the first time and after each restart.
"""

import asyncio
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from phasesplit import Reply
from phasesplit.core.errors import InvalidRequest, Unavailable
from phasesplit.core.machine import collect_rarely, tune_for_many_streams
from phasesplit.rpc.channels import join_address
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.resources import ActorResources
from phasesplit_app.first_request import send_first_request
from phasesplit_app.logs import configure_logging
from router.link.framing import FOLDER_PREFIX, socket_in
from router.scheduling.cluster_state import Role
from router.settings import Ports
from router.shared_ports import PortReservation
from router.workers.spec import State, WorkerSpec, missing_phase

if TYPE_CHECKING:
    from router.link.server import SchedulerServer
    from router.server import FrontEndServer, Router

_log = logging.getLogger(__name__)


class Endpoints(NamedTuple):
    """Where the router listens. The first start chooses them, and a restart keeps them."""

    ports: Ports
    socket_folder: str = ""
    """With front ends: the private folder of their link to the scheduler."""


@dataclass(frozen=True)
class RouterState:
    """What the router reports to the deployment on each `sync`."""

    states: Mapping[str, State]
    """Each worker's state, by name."""
    requested_sizes: Mapping[Role, int] | None
    """New pool sizes from a `scale` call, until the deployment has applied them."""
    request_id: str
    """Identifies that call. The deployment sends it back, so a lost reply loses no resize."""


class _Actor:
    def __init__(self, config: ActorConfig) -> None:
        configure_logging()
        collect_rarely()
        self._config = config
        if config.hub_token:
            os.environ["HF_TOKEN"] = config.hub_token

    async def node(self) -> tuple[str, str]:
        """Return the IP address of the actor's node, and a description of it for messages."""
        ip, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        return ip, f"{socket.gethostname()} ({ip}, node {node_id[:8]})"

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

    async def ensure_started(self) -> str:
        """Load the model and start serving, unless already done. Return the worker's address."""
        if not self._address:
            # Imported here, so that only workers load torch.
            from phasesplit_app.worker import Worker, start_engine

            config, (host, _) = self._config, await self.node()
            engine = start_engine(config.model, config.engine)
            worker = Worker(engine, host, 0, config.router.workers, config.engine.kv_transport)
            self._run_in_background(worker.run_or_exit())
            self._address = join_address(host, worker.port)
        return self._address


class RouterActor(_Actor):
    """The whole router or, with `--frontends`, only its scheduler."""

    _router: "Router | SchedulerServer | None" = None
    _sizes: Mapping[Role, int] | None = None
    _requested_sizes: Mapping[Role, int] | None = None
    _request_id = ""

    async def ensure_started(self, endpoints: Endpoints) -> Endpoints:
        """Start the router, unless already done. Return where it listens."""
        if self._router is None:
            start = self._start_scheduler if self._config.router.frontends else self._start_router
            self._router, self._endpoints = start(endpoints)
            tune_for_many_streams()
            self._run_in_background(self._router.run())
        return self._endpoints

    def _start_router(self, endpoints: Endpoints) -> tuple["Router", Endpoints]:
        from router.server import Router

        config = self._config
        settings = replace(config.router, ports=endpoints.ports)
        self._whole = router = Router(config.model, settings, config.model_name, self._resize)
        return router, Endpoints(router.ports)

    def _start_scheduler(self, endpoints: Endpoints) -> tuple["SchedulerServer", Endpoints]:
        from router.link.server import SchedulerServer

        config, (ports, folder) = self._config, endpoints
        self._reservation = PortReservation(config.router.host, ports, is_restart=bool(folder))
        folder = folder or tempfile.mkdtemp(prefix=FOLDER_PREFIX)
        scheduler = SchedulerServer(
            config.model, config.router, config.model_name, socket_in(folder), self._resize
        )
        return scheduler, Endpoints(self._reservation.ports, folder)

    async def sync(
        self,
        specs: Sequence[WorkerSpec],
        sizes: Mapping[Role, int] | None,
        max_ranks: int,
        applied_request_id: str,
    ) -> RouterState | None:
        """Give the router the full list of workers, and return its state.

        Returns None if the router is not running, which means that Ray has restarted the actor.
        """
        if self._router is None:
            return None
        self._sizes, self._max_ranks = sizes, max_ranks  # `sizes` is None during start-up.
        registry = self._router.registry
        await registry.update(specs)
        if applied_request_id == self._request_id:
            self._requested_sizes = None
        states = {name: link.state for name, link in registry.connections.items()}
        return RouterState(states, self._requested_sizes, self._request_id)

    async def wait_until_ready(self) -> None:
        assert self._router
        await self._router.wait_until_ready()

    async def first_request(self) -> tuple[str, Reply]:
        """Not for a scheduler, which has no API of its own."""
        return await send_first_request(self._whole.front_end.grpc_api)

    async def finish_requests(self, timeout_s: float) -> None:
        if self._router:
            await self._router.finish_requests(timeout_s)

    def _resize(self, changes: Mapping[Role, int]) -> Mapping[Role, int]:
        """Handle a `scale` call: validate the new sizes, and hold them for the next `sync`."""
        if self._sizes is None:
            raise Unavailable("The server is still starting. Scale it once it is ready.")
        sizes = {**(self._requested_sizes or self._sizes), **changes}
        if phase := missing_phase(sizes):
            raise InvalidRequest(f"These sizes would leave no worker to {phase}.")
        degrees = {role: self._config.for_pool(role).engine.tensor_parallel for role in sizes}
        if (ranks := sum(size * degrees[role] for role, size in sizes.items())) > self._max_ranks:
            unit = "ranks" if max(degrees.values()) > 1 else "workers"
            raise InvalidRequest(
                f"These sizes need {ranks} {unit}, but there is room for {self._max_ranks}."
            )
        self._requested_sizes, self._request_id = sizes, secrets.token_hex(8)
        return sizes


class FrontEndActor(_Actor):
    _server: "FrontEndServer | None" = None

    async def is_started(self) -> bool:
        return self._server is not None

    async def ensure_started(self, name: str, endpoints: Endpoints) -> None:
        if self._server is None:
            from router.server import FrontEndServer

            config, path = self._config, socket_in(endpoints.socket_folder)
            settings = replace(config.router, ports=endpoints.ports)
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
    remote: Any = ray.remote(actor)
    remote = remote.options(**needs, resources=dict(resources.custom), max_restarts=-1)
    return remote.remote(replace(config, engine=engine))
