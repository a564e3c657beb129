"""The worker and the router as Ray actors.

Their methods are safe to repeat, and `ensure_started` brings one back after Ray restarts it.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray

from phasesplit import Reply
from phasesplit.core.errors import InvalidRequest, Unavailable
from phasesplit.core.machine import collect_rarely, tune_for_many_streams
from phasesplit.rpc.channels import join_address
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.resources import ActorResources
from phasesplit_app.first_request import send_first_request
from phasesplit_app.logs import configure_logging
from router.scheduling.cluster_state import Role
from router.settings import Ports
from router.workers.spec import State, WorkerSpec, missing_phase

if TYPE_CHECKING:
    from router.server import Router

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RouterState:
    states: Mapping[str, State]
    requested_sizes: Mapping[Role, int] | None
    """Set once after each `scale`."""


class _Actor:
    def __init__(self, config: ActorConfig) -> None:
        configure_logging()
        collect_rarely()
        self._config = config
        if config.hub_token:
            os.environ["HF_TOKEN"] = config.hub_token

    async def node(self) -> tuple[str, str]:
        """Return the address of the actor's node, and how to name that node to a person."""
        ip, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        return ip, f"{socket.gethostname()} ({ip}, node {node_id[:8]})"

    def _run_in_background(self, service: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await service
            except Exception:
                _log.exception("The service failed")
                os._exit(1)  # It must not live on as an actor that seems healthy.

        self._task = asyncio.create_task(run())


class WorkerActor(_Actor):
    _address = ""

    async def address(self) -> str:
        """Empty after a restart."""
        return self._address

    async def ensure_started(self) -> str:
        """Return the address at which the other nodes reach the worker."""
        if not self._address:
            # Imported here, so that only workers load torch.
            from phasesplit.engine.startup.loading import load_engine
            from phasesplit_app.worker import Worker

            config, (host, _) = self._config, await self.node()
            engine = load_engine(config.model, config.engine)
            worker = Worker(engine, host, 0, config.router.workers)
            self._run_in_background(worker.run_or_exit())
            self._address = join_address(host, worker.port)
        return self._address


class RouterActor(_Actor):
    _router: "Router | None" = None
    _sizes: Mapping[Role, int] | None = None
    _requested_sizes: Mapping[Role, int] | None = None

    async def ensure_started(self, ports: Ports) -> Ports:
        """Return the ports on which the router listens."""
        if self._router is None:
            from router.server import Router

            config = self._config
            settings = replace(config.router, ports=ports)
            self._router = Router(config.model, settings, config.model_name, self._resize)
            tune_for_many_streams()
            self._run_in_background(self._router.run())
        return self._router.ports

    async def sync(
        self,
        specs: Sequence[WorkerSpec],
        sizes: Mapping[Role, int] | None,
        max_workers: int,
    ) -> RouterState | None:
        """Tell the router of the workers, and hear what it knows, or None if it is not started."""
        if self._router is None:
            return None
        self._sizes, self._max_workers = sizes, max_workers  # No sizes during start-up.
        registry = self._router.registry
        await registry.update(specs)
        requested, self._requested_sizes = self._requested_sizes, None
        self._sizes = requested or sizes
        states = {name: link.state for name, link in registry.connections.items()}
        return RouterState(states, requested)

    async def first_request(self) -> tuple[str, Reply]:
        await self._started.wait_until_ready()
        return await send_first_request(self._started.front_end)

    async def finish_requests(self, timeout_s: float) -> None:
        if self._router:
            await self._router.finish_requests(timeout_s)

    @property
    def _started(self) -> "Router":
        assert self._router
        return self._router

    def _resize(self, changes: Mapping[Role, int]) -> Mapping[Role, int]:
        if self._sizes is None:
            raise Unavailable("It is still starting. Scale it once it is ready.")
        sizes = {**(self._requested_sizes or self._sizes), **changes}
        if phase := missing_phase(sizes):
            raise InvalidRequest(f"That would leave no worker to {phase}.")
        if (workers := sum(sizes.values())) > self._max_workers:
            raise InvalidRequest(
                f"That makes {workers} workers, and there is room for {self._max_workers}."
            )
        self._requested_sizes = sizes
        return sizes


def spawn(actor: type[_Actor], resources: ActorResources, config: ActorConfig) -> Any:
    engine = replace(config.engine, device=resources.device, memory_share=resources.memory_share)
    needs = {"num_cpus": resources.cpus, "num_gpus": resources.gpus}
    remote: Any = ray.remote(actor)
    remote = remote.options(**needs, resources=dict(resources.custom), max_restarts=-1)
    return remote.remote(replace(config, engine=engine))
