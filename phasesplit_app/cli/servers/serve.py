"""`phasesplit serve`: a whole server from one command, on this machine or on a Ray cluster."""

import asyncio
import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from phasesplit.core.errors import StartupError
from phasesplit.rpc.channels import DEFAULT_ADDRESS
from phasesplit.rpc.credentials import API_KEY_VARIABLE, CallerAccess
from phasesplit_app.cli import options
from phasesplit_app.cli.servers.pool_options import AutoscaleFlags
from phasesplit_app.cli.servers.ray_server import Addresses, RayServerFlags
from phasesplit_app.cli.signals import SignalHandler
from phasesplit_app.cli.terminal import announce_ready, say
from phasesplit_app.cluster.placement import job_stop_wait_s
from phasesplit_app.first_request import EXAMPLE_PROMPT
from phasesplit_app.key_reload import watch_keys

if TYPE_CHECKING:
    from phasesplit_app.cluster.deployment import Deployment


def serve(
    *,
    server: RayServerFlags,
    autoscale: AutoscaleFlags,
    routing: options.Routing,
    drain_timeout: options.DrainTimeout = options.DRAIN_TIMEOUT_S,
) -> None:
    """Start the workers and the router as Ray actors, and serve MODEL until stopped."""
    for role, max_size in autoscale.max_sizes.items():
        if max_size < server.sizes[role]:
            raise StartupError(
                f"--max-{role} is {max_size}. It must be at least --{role}, "
                f"which is {server.sizes[role]}."
            )
    if (wait_s := job_stop_wait_s()) is not None and wait_s < drain_timeout:
        say(
            f"`ray job stop` will cut off requests after {wait_s} s. To let them finish, set "
            f"RAY_JOB_STOP_WAIT_TIME_S={drain_timeout + 10:.0f} in the job's environment.",
            style="yellow",
        )

    async def on_ready(
        deployment: "Deployment", addresses: Addresses, signals: SignalHandler
    ) -> None:
        _print_examples(addresses, server.callers)
        signals.finish_requests = partial(deployment.finish_requests, drain_timeout)
        announce_ready(**addresses)
        watching = watch_keys(server.callers, deployment.set_keys)
        await asyncio.gather(deployment.supervise(), watching)

    replace(server, autoscale=autoscale).run(routing, on_ready)


def _print_examples(addresses: Addresses, callers: CallerAccess) -> None:
    flags = "" if addresses["grpc"] == DEFAULT_ADDRESS else f" --address {addresses['grpc']}"
    flags += " --tls" if callers.identity else ""
    key = f", with {API_KEY_VARIABLE} set" if callers.api_keys else ""
    is_job = job_stop_wait_s() is not None
    if is_job:
        say(f"\n`ray job stop` stops the server. On the head node or through a tunnel{key}, try:")
    else:
        say(f"\nCtrl-C stops the server. In another terminal{key}, try:")
    command = "phasesplit" if is_job else _command_name()
    for example in ("chat", f'generate "{EXAMPLE_PROMPT}"', "status"):
        say(f"  {command} {example}{flags}", style="bold")
    url = f"{'https' if callers.identity else 'http'}://{addresses['http']}"
    say(f"The live page is at {url}/ and the OpenAI-compatible API is at {url}/v1")


def _command_name() -> str:
    """The command that runs this program in a new terminal, with no virtual environment active."""
    if Path(sys.argv[0]).name == "__main__.py":
        return f"{shlex.quote(sys.executable)} -m phasesplit_app"
    return "phasesplit" if shutil.which("phasesplit") == sys.argv[0] else shlex.quote(sys.argv[0])
