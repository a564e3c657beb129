"""`phasesplit worker` and `phasesplit router`: a server's parts, started without Ray."""

import asyncio
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from phasesplit.core.errors import StartupError
from phasesplit.core.machine import tune_for_many_streams
from phasesplit.rpc.channels import check_port_free, join_address
from phasesplit.rpc.credentials import API_KEY_VARIABLE, CLUSTER_SECRET_VARIABLE
from phasesplit_app.cli import access, options
from phasesplit_app.cli.signals import SignalHandler
from phasesplit_app.cli.terminal import announce_ready, say, stage
from router.event_loop import use_uvloop
from router.scheduling.cluster_state import Role
from router.workers.spec import WorkerSpec, missing_phase

if TYPE_CHECKING:
    from phasesplit_app.cli.servers.router_processes import RouterProcesses
    from router.server import Router

WORKER_PORT = 50061

Addresses = Annotated[
    list[str] | None,
    Option(metavar="HOST:PORT", help="A worker in this pool. Repeat the flag, or use commas."),
]


def worker(
    model: options.Model,
    host: options.Host = "127.0.0.1",
    port: options.Port = WORKER_PORT,
    *,
    settings: options.Engine,
    memory_share: Annotated[
        float, Option(min=0.01, max=1, help="The fraction of device memory for this worker.")
    ] = 1.0,
    workers: access.WorkerServerAccess,
    allow_no_key: access.AllowNoKey = False,
) -> None:
    """Run one worker without Ray. The router's flags decide whether it prefills or decodes."""
    access.require_key(host, bool(workers.secrets), CLUSTER_SECRET_VARIABLE, allow_no_key)
    for rank in range(settings.tensor_parallel if port else 1):
        if port + rank > 65535:
            raise StartupError(f"Rank {rank} would use port {port + rank}. The limit is 65535.")
        check_port_free(host, port + rank)
    with stage(f"Loading {model}"):
        from phasesplit_app.worker import Worker, start_engine

        engine = start_engine(model, replace(settings, memory_share=memory_share))
    say(engine.describe())

    async def run() -> None:
        server = Worker(engine, host, port, workers, settings.kv_transport)
        announce_ready(grpc=join_address(host, server.port))
        await server.run_or_exit()

    SignalHandler().run(run)


def router(
    model: options.Model,
    prefill: Addresses = None,
    decode: Addresses = None,
    mixed: Addresses = None,
    *,
    routing: options.Routing,
    drain_timeout: options.DrainTimeout = options.DRAIN_TIMEOUT_S,
    callers: access.ApiAccess,
    workers: access.RouterToWorkerAccess,
    allow_no_key: access.AllowNoKey = False,
) -> None:
    """Run the router without Ray, in front of workers at known addresses."""
    specs = _parse_worker_specs({Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed})
    access.require_key(routing.host, bool(callers.api_keys), API_KEY_VARIABLE, allow_no_key)
    routing.ports.check_free(routing.host)

    routing = replace(routing, callers=callers, workers=workers)

    async def load() -> "Router | RouterProcesses":
        if routing.frontends:
            from phasesplit_app.cli.servers.router_processes import RouterProcesses

            say("Starting the scheduler and its front ends ...")
            return RouterProcesses(model, routing, specs, drain_timeout)
        with stage(f"Loading the tokenizer of {model}"):
            from router.server import Router

            server = Router(model, routing)
        tune_for_many_streams()
        await server.registry.update(specs)
        return server

    async def run() -> None:
        server = await load()
        serving = asyncio.create_task(server.run())
        ready = asyncio.create_task(server.wait_until_ready())
        try:
            with stage("Waiting for " + ", ".join(spec.address for spec in specs)):
                done, _ = await asyncio.wait([serving, ready], return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()  # `serving` ends only by raising.
            signals.finish_requests = partial(server.finish_requests, drain_timeout)
            announce_ready(**server.ports.on(routing.host))
            await asyncio.shield(serving)
        finally:
            ready.cancel()
            serving.cancel()
            await asyncio.wait([serving])

    use_uvloop()
    signals = SignalHandler()
    signals.run(run)


def _parse_worker_specs(pools: dict[Role, list[str] | None]) -> list[WorkerSpec]:
    specs = [
        WorkerSpec(f"{role}-{index}", role, address)
        for role, values in pools.items()
        for index, address in enumerate(" ".join(values or ()).replace(",", " ").split())
    ]
    for address, times in Counter(spec.address for spec in specs).items():
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise StartupError(f"A worker's address is HOST:PORT, not {address!r}.")
        if times > 1:
            raise StartupError(f"{address} is listed twice. For both phases, use --mixed once.")
    if missing_phase(Counter(spec.role for spec in specs)):
        raise StartupError("Give --prefill HOST:PORT and --decode HOST:PORT, or --mixed HOST:PORT.")
    return specs
