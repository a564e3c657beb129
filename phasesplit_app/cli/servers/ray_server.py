"""What `serve` and `batch` share: the flags for a whole server, and bringing it up on Ray."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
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
from phasesplit_app.cli.signals import Stopper, interrupt_on_stop_signals
from phasesplit_app.cli.terminal import describe, say, stage
from phasesplit_app.cluster import sites
from phasesplit_app.cluster.embedded import embedded_ray
from phasesplit_app.cluster.launch import Launch
from phasesplit_app.cluster.seats import embedded_seats
from router.scheduling.cluster_state import Role
from router.settings import RouterSettings
from router.workers.spec import missing_phase

if TYPE_CHECKING:
    from phasesplit_app.cluster.deployment import Deployment

_size = partial(Option, min=0, max=sites.MAX_WORKERS)
_cluster = partial(Option, rich_help_panel="Cluster")

Use = Callable[["Deployment", dict[str, str], Stopper], Awaitable[None]]
"""Runs beside a server that is ready at these addresses. The server stops when it returns."""


@dataclass(frozen=True)
class Server:
    model: str
    sizes: Mapping[Role, int]
    engine: EngineSettings
    ray_address: str | None
    startup_timeout_s: float
    callers: CallerAccess
    workers: WorkerAccess
    allow_no_key: bool

    def run(self, routing: RouterSettings, use: Use) -> None:
        has_key = bool(self.callers.api_keys)
        access.require_key(routing.host, has_key, API_KEY_VARIABLE, self.allow_no_key)
        routing = replace(routing, callers=self.callers, workers=self.workers)
        launch = Launch(self.model, self.model, self.engine, routing)
        interrupt_on_stop_signals()
        if address := sites.cluster_address(self.ray_address):
            place = _on_cluster(launch, address)
        else:
            place = _on_this_machine(launch, sum(self.sizes.values()))
        with place as (site, launch):
            stopper = Stopper()
            stopper.run(partial(self._start_and_use, site, launch, use, stopper))
            say("Stopping ...")

    async def _start_and_use(
        self, site: sites.Site, launch: Launch, use: Use, stopper: Stopper
    ) -> None:
        from phasesplit_app.cluster.deployment import Deployment  # Ray may be imported only now.

        with stage("Loading the model (the first start on a machine also compiles kernels)"):
            deployment = Deployment(
                site, launch, self.startup_timeout_s, lambda news: say(f"  {news}")
            )
            addresses = await deployment.start(self.sizes)
        prompt, reply = await deployment.first_request()
        say(f"First request: {prompt}\n  {reply.text.strip() or reply.token_ids}")
        say(f"  {describe(reply)}", style="dim")
        await use(deployment, addresses, stopper)


def _server(
    model: options.Model,
    prefill: Annotated[int, _size(help="Workers that compute prompts.")] = 1,
    decode: Annotated[int, _size(help="Workers that generate.")] = 1,
    mixed: Annotated[int, _size(help="Workers that do both.")] = 0,
    *,
    engine: options.Engine,
    ray_address: Annotated[
        str | None, _cluster(help="auto or HOST:PORT, to join a cluster. A job joins its own.")
    ] = None,
    startup_timeout: Annotated[
        float, _cluster(min=0, help="Seconds that a worker may wait for a node.")
    ] = 900,
    callers: access.Callers,
    workers: access.BetweenWorkers,
    allow_no_key: access.AllowNoKey = False,
) -> Server:
    sizes = {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed}
    if phase := missing_phase(sizes):
        raise StartupError(
            f"--{phase} 0 leaves a phase with no worker. Give it 1, or add --mixed 1."
        )
    workers = replace(workers, secrets=workers.secrets or (secrets.token_urlsafe(32),))
    return Server(
        model, sizes, engine, ray_address, startup_timeout, callers, workers, allow_no_key
    )


ChosenServer = Annotated[Server, Group(_server)]


@contextlib.contextmanager
def _on_this_machine(launch: Launch, workers: int) -> Iterator[tuple[sites.Site, Launch]]:
    engine = launch.engine
    launch.router.ports.check_free(launch.router.host)
    folder = source.locate(launch.model)
    config = read_config(folder)
    engine.context_tokens(config)
    say("Starting Ray ...")
    with embedded_ray(actors=min(workers, 16) + 1) as gpus:
        seats = embedded_seats(workers, gpus, engine.device)
        room = max(workers, gpus) if seats[0].gpus else engine.check_host_memory(config, workers)
        if engine.load_format != LoadFormat.DUMMY:
            with stage(f"Fetching the weights of {launch.model}"):
                source.fetch_weights(launch.model, folder)
        yield sites.ThisMachine(seats, room), replace(launch, model=str(folder))


@contextlib.contextmanager
def _on_cluster(launch: Launch, address: str) -> Iterator[tuple[sites.Site, Launch]]:
    """Each node finds the model for itself, with this process's Hugging Face token."""
    from huggingface_hub import get_token

    # Before joining: nodes that share this machine then unpack the job's folder over it again.
    import phasesplit_app.cluster.deployment  # noqa: F401

    launch = replace(launch, model=source.pinned(launch.model), hub_token=get_token())
    say(f"Joining the Ray cluster at {address} ...")
    with sites.joined_ray(address):
        yield sites.Cluster(launch.engine.device), launch
