"""`phasesplit serve`: a whole server from one command, on this machine or on a Ray cluster."""

import contextlib
import secrets
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import LoadFormat
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.rpc.channels import DEFAULT_ADDRESS, check_port_free
from phasesplit.rpc.credentials import API_KEY_VARIABLE
from phasesplit_app.cli import access, options
from phasesplit_app.cli.signals import Stopper, interrupt_on_stop_signals
from phasesplit_app.cli.terminal import announce_ready, describe, say, stage
from phasesplit_app.cluster import sites
from phasesplit_app.cluster.embedded import embedded_ray
from phasesplit_app.cluster.launch import Launch
from phasesplit_app.cluster.seats import embedded_seats
from phasesplit_app.first_request import OPENING
from router.ledger import Role
from router.members import missing_phase
from router.settings import RouterSettings

_size = partial(Option, min=0, max=sites.MAX_WORKERS)
_cluster = partial(Option, rich_help_panel="Cluster")


def serve(
    model: options.Model,
    prefill: Annotated[int, _size(help="Workers that compute prompts.")] = 1,
    decode: Annotated[int, _size(help="Workers that generate.")] = 1,
    mixed: Annotated[int, _size(help="Workers that do both.")] = 0,
    *,
    routing: options.Routing,
    drain_timeout: options.DrainTimeout = options.DRAIN_TIMEOUT_S,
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
) -> None:
    """Start the workers and the router as Ray actors, and serve MODEL until stopped."""
    sizes = {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed}
    if phase := missing_phase(sizes):
        raise StartupError(
            f"--{phase} 0 leaves a phase with no worker. Give it 1, or add --mixed 1."
        )
    access.require_key(routing.host, bool(callers.api_keys), API_KEY_VARIABLE, allow_no_key)
    workers = replace(workers, secrets=workers.secrets or (secrets.token_urlsafe(32),))
    launch = Launch(model, model, engine, replace(routing, callers=callers, workers=workers))
    interrupt_on_stop_signals()
    if address := sites.cluster_address(ray_address):
        place = _on_cluster(launch, address, drain_timeout)
    else:
        place = _on_this_machine(launch, sum(sizes.values()))
    with place as (site, launch):
        from phasesplit_app.cluster.deployment import Deployment  # Ray may be imported only now.

        async def run() -> None:
            with stage("Loading the model (the first start on a machine also compiles kernels)"):
                deployment = Deployment(
                    site, launch, startup_timeout, lambda news: say(f"  {news}")
                )
                address = await deployment.start(sizes)
            prompt, reply = await deployment.first_request()
            say(f"First request: {prompt}\n  {reply.text.strip() or reply.token_ids}")
            say(f"  {describe(reply)}", style="dim")
            _suggest_commands(address, launch.router)
            stopper.finish_requests = partial(deployment.finish_requests, drain_timeout)
            announce_ready(address)
            await deployment.supervise()

        stopper = Stopper()
        stopper.run(run)
        say("Stopping ...")


@contextlib.contextmanager
def _on_this_machine(launch: Launch, workers: int) -> Iterator[tuple[sites.Site, Launch]]:
    engine = launch.engine
    check_port_free(launch.router.host, launch.router.port)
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
def _on_cluster(
    launch: Launch, address: str, drain_timeout_s: float
) -> Iterator[tuple[sites.Site, Launch]]:
    """Each node finds the model for itself, with this process's Hugging Face token."""
    from huggingface_hub import get_token

    # Before joining: nodes that share this machine then unpack the job's folder over it again.
    import phasesplit_app.cluster.deployment  # noqa: F401

    if (wait_s := sites.job_stop_wait_s()) is not None and wait_s < drain_timeout_s:
        say(
            f"`ray job stop` will cut off requests after {wait_s} s. To let them finish, set "
            f"RAY_JOB_STOP_WAIT_TIME_S={drain_timeout_s + 10:.0f} in the job's environment.",
            style="yellow",
        )
    launch = replace(launch, model=source.pinned(launch.model), hub_token=get_token())
    say(f"Joining the Ray cluster at {address} ...")
    with sites.joined_ray(address):
        yield sites.Cluster(launch.engine.device), launch


def _suggest_commands(address: str, settings: RouterSettings) -> None:
    flags = "" if address == DEFAULT_ADDRESS else f" --address {address}"
    flags += " --tls" if settings.callers.identity else ""
    key = f", with {API_KEY_VARIABLE} set" if settings.callers.api_keys else ""
    is_job = sites.job_stop_wait_s() is not None
    if is_job:
        say(f"\n`ray job stop` stops the server. On the head node or through a tunnel{key}, try:")
    else:
        say(f"\nCtrl-C stops the server. In another terminal{key}, try:")
    command = "phasesplit" if is_job else _command_name()
    for example in ("chat", f'generate "{OPENING}"', "status"):
        say(f"  {command} {example}{flags}", style="bold")


def _command_name() -> str:
    """What runs this program in a fresh terminal, where no virtual environment is active."""
    if Path(sys.argv[0]).name == "__main__.py":
        return f"{shlex.quote(sys.executable)} -m phasesplit_app"
    return "phasesplit" if shutil.which("phasesplit") == sys.argv[0] else shlex.quote(sys.argv[0])
