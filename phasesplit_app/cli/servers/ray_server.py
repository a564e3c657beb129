"""Shared by `serve` and `batch`: the flags that describe a whole server, and its start on Ray."""

import contextlib
import os
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import EngineSettings, LoadFormat
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.rpc.credentials import API_KEY_VARIABLE, CallerAccess, WorkerAccess
from phasesplit_app.cli import access, options
from phasesplit_app.cli.groups import Group
from phasesplit_app.cli.servers.pool_options import PoolFlags
from phasesplit_app.cli.signals import SignalHandler, interrupt_on_stop_signals
from phasesplit_app.cli.terminal import describe_reply, say, stage
from phasesplit_app.cluster import placement
from phasesplit_app.cluster.actor_config import STARTUP_TIMEOUT_S, ActorConfig
from phasesplit_app.cluster.embedded import embedded_ray
from phasesplit_app.cluster.resources import NICENESS_VARIABLE, embedded_resources
from router.scheduling.worker_state import Role
from router.settings import RouterSettings
from router.workers.pools import AutoscaleSettings
from router.workers.spec import missing_phase

if TYPE_CHECKING:
    from phasesplit_app.cluster.deployment import Deployment

_size = partial(Option, min=0, max=placement.MAX_WORKERS)
_cluster = partial(Option, rich_help_panel="Cluster")

_RaySession = Iterator[tuple[placement.ActorPlacement, ActorConfig]]

Addresses = dict[str, str]
"""The router's HOST:PORT for "grpc" and for "http"."""
OnReady = Callable[["Deployment", Addresses, SignalHandler], Awaitable[None]]
"""Called once the server is ready. The server stops when this returns."""


@dataclass(frozen=True)
class RayServer:
    """A server as its flags describe it. Nothing starts until `run`."""

    model: str
    sizes: Mapping[Role, int]
    engine: EngineSettings
    ray_address: str | None
    startup_timeout_s: float
    callers: CallerAccess
    workers: WorkerAccess
    allow_no_key: bool
    pool_engines: Mapping[Role, EngineSettings]
    autoscale: AutoscaleSettings = field(default_factory=AutoscaleSettings)

    def run(self, routing: RouterSettings, on_ready: OnReady) -> None:
        """Start or join Ray, start the actors, and run `on_ready` until it ends or is stopped."""
        has_key = bool(self.callers.api_keys)
        access.require_key(routing.host, has_key, API_KEY_VARIABLE, self.allow_no_key)
        routing = replace(routing, callers=self.callers, workers=self.workers)
        config = ActorConfig(self.model, self.model, self.engine, routing, self.startup_timeout_s)
        config = replace(config, pool_engines=self.pool_engines, autoscale=self.autoscale)
        interrupt_on_stop_signals()
        if address := placement.cluster_address(self.ray_address):
            ray_session = _join_cluster(config, address)
        else:
            ray_session = _start_local_ray(config, self.sizes)
        with ray_session as (actor_placement, config):
            signals = SignalHandler()
            signals.run(partial(self._start, actor_placement, config, on_ready, signals))
            say("Stopping ...")

    async def _start(
        self,
        actor_placement: placement.ActorPlacement,
        config: ActorConfig,
        on_ready: OnReady,
        signals: SignalHandler,
    ) -> None:
        # Not at the top of the file: Ray must be imported after `embedded_ray` sets its
        # environment.
        from phasesplit_app.cluster.deployment import Deployment

        deployment = Deployment(actor_placement, config, lambda line: say(f"  {line}"))
        with contextlib.closing(deployment):
            with stage("Loading the model (the first start on a machine also compiles kernels)"):
                addresses = await deployment.start(self.sizes)
            prompt, reply = await deployment.first_request()
            say(f"First request: {prompt}\n  {reply.text.strip() or reply.token_ids}")
            say(f"  {describe_reply(reply)}", style="dim")
            await on_ready(deployment, addresses, signals)


def _server(
    model: options.Model,
    prefill: Annotated[int, _size(help="The number of prefill workers.")] = 1,
    decode: Annotated[int, _size(help="The number of decode workers.")] = 1,
    mixed: Annotated[int, _size(help="The number of workers that do both phases.")] = 0,
    *,
    engine: options.Engine,
    pool_changes: PoolFlags,
    ray_address: Annotated[
        str | None, _cluster(help="Join a Ray cluster: auto or HOST:PORT. Not needed in a job.")
    ] = None,
    startup_timeout: Annotated[
        float, _cluster(min=0, help="Seconds that a worker may wait for a node.")
    ] = STARTUP_TIMEOUT_S,
    callers: access.ApiAccess,
    workers: access.WorkerServerAccess,
    allow_no_key: access.AllowNoKey = False,
) -> RayServer:
    sizes = {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed}
    if phase := missing_phase(sizes):
        raise StartupError(
            f"--{phase} 0 leaves a phase with no worker. Use --{phase} 1, or add --mixed 1."
        )
    # Workers always require a cluster secret. If none was given, generate one.
    workers = replace(workers, secrets=workers.secrets or (secrets.token_urlsafe(32),))
    pools = {role: replace(engine, **changes) for role, changes in pool_changes.items()}
    return RayServer(
        model, sizes, engine, ray_address, startup_timeout, callers, workers, allow_no_key, pools
    )


RayServerFlags = Annotated[RayServer, Group(_server)]


@contextlib.contextmanager
def _start_local_ray(config: ActorConfig, sizes: Mapping[Role, int]) -> _RaySession:
    """Start a private Ray on this machine, and download the weights once for all workers."""
    engines = [config.for_pool(role).engine for role, size in sizes.items() for _ in range(size)]
    engine, workers = max(engines, key=lambda each: each.tensor_parallel), len(engines)
    degrees = [each.tensor_parallel for each in engines]
    sharded = [degree for degree in degrees if degree > 1]
    config.router.ports.check_free(config.router.host)
    folder = source.locate(config.model)
    model_config = read_config(folder)
    engine.check_model(model_config)  # Reject bad flags before starting Ray.
    say("Starting Ray ...")
    with embedded_ray(actors=min(workers + config.router.frontends, 16) + 1) as gpus:
        resources = embedded_resources(workers, gpus, engine.device, sharded)
        if resources[0].gpus:
            max_ranks = gpus
        else:
            max_ranks = engine.check_host_memory(model_config, workers) * min(degrees)
        if engine.load_format != LoadFormat.DUMMY:
            with stage(f"Fetching the weights of {config.model}"):
                source.fetch_weights(config.model, folder)
        max_ranks, largest = max(max_ranks, sum(degrees)), {**sizes, **config.autoscale.max_sizes}
        if sum(size * config.ranks_of(role) for role, size in largest.items()) > max_ranks:
            room = f"{max_ranks} {'ranks' if sharded else 'workers'}"
            say(f"Autoscaling will stop at {room}, which is all that fit here.", style="yellow")
        yield placement.LocalPlacement(resources, max_ranks), replace(config, model=str(folder))


@contextlib.contextmanager
def _join_cluster(config: ActorConfig, address: str) -> _RaySession:
    """Join an existing Ray cluster. Each node downloads the model, with this process's token."""
    # Import before joining. Afterwards, a Ray node on this machine may unpack the job's working
    # directory again, and its files briefly disappear.
    import phasesplit_app.cluster.deployment  # noqa: F401

    environment = {NICENESS_VARIABLE: os.environ.get(NICENESS_VARIABLE, "0")}
    config = replace(config, model=source.pin_revision(config.model), environment=environment)
    say(f"Joining the Ray cluster at {address} ...")
    with placement.connect_to_ray(address) as session_folder:
        yield placement.ClusterPlacement(config.engine.device, session_folder), config
