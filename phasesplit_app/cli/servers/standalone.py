"""`phasesplit worker` and `phasesplit router`: a server's parts, started without Ray."""

import asyncio
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from phasesplit.core.errors import StartupError
from phasesplit.core.host.machine import tune_for_many_streams
from phasesplit.rpc.channels import check_port_free, join_address
from phasesplit.rpc.credentials import API_KEY_VARIABLE, CLUSTER_SECRET_VARIABLE
from phasesplit_app.cli import access, options
from phasesplit_app.cli.signals import SignalHandler
from phasesplit_app.cli.terminal import announce_ready, say, stage
from phasesplit_app.key_reload import watch_keys
from router.event_loop import use_uvloop
from router.scheduling.worker_state import Role
from router.workers.discovery import (
    DNS_PREFIX,
    DiscoveryState,
    DnsPool,
    WorkerDiscovery,
    WorkerSources,
)
from router.workers.spec import WorkerSpec, missing_phase

if TYPE_CHECKING:
    from phasesplit_app.cli.servers.router_processes import RouterProcesses
    from router.server import Router

WORKER_PORT = 50061
_DNS_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)

Addresses = Annotated[
    list[str] | None,
    Option(
        metavar="HOST:PORT",
        help="A worker in this pool, or dns+NAME:PORT for every address that NAME has. "
        "Repeat the flag, or use commas.",
    ),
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
    drain_timeout: Annotated[
        float, Option(min=0, max=86_400, help="Seconds for the router to drain it after SIGTERM.")
    ] = options.DRAIN_TIMEOUT_S,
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
        signals.finish_requests = partial(server.finish_requests, drain_timeout)
        announce_ready(grpc=join_address(host, server.port))
        await server.run_or_exit()

    signals = SignalHandler()
    signals.run(run)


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
    """Run the router without Ray, in front of workers at known addresses or DNS names."""
    sources = parse_workers({Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed})
    access.require_key(routing.host, bool(callers.api_keys), API_KEY_VARIABLE, allow_no_key)
    routing.ports.check_free(routing.host)

    routing = replace(routing, callers=callers, workers=workers)

    async def load() -> tuple["Router | RouterProcesses", WorkerDiscovery | None]:
        if routing.frontends:
            from phasesplit_app.cli.servers.router_processes import RouterProcesses

            say("Starting the scheduler and its front ends ...")
            return RouterProcesses(model, routing, sources, drain_timeout), None
        with stage(f"Loading the tokenizer of {model}"):
            from router.server import Router

            server = Router(model, routing)
        tune_for_many_streams()
        discovery = WorkerDiscovery(server.registry, sources, DiscoveryState())
        await discovery.update()
        return server, discovery

    async def announce(server: "Router | RouterProcesses") -> None:
        awaited = [*(spec.address for spec in sources.fixed), *map(str, sources.dns_pools)]
        with stage("Waiting for " + ", ".join(awaited)):
            await server.wait_until_ready()
        signals.finish_requests = partial(server.finish_requests, drain_timeout)
        announce_ready(**server.ports.on(routing.host))

    async def run() -> None:
        server, discovery = await load()
        jobs = [server.run(), announce(server), *([discovery.run()] if discovery else [])]
        jobs.append(watch_keys(callers, server.set_keys))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    use_uvloop()
    signals = SignalHandler()
    signals.run(run)


def parse_workers(pools: dict[Role, list[str] | None]) -> WorkerSources:
    """Turn the values of --prefill, --decode and --mixed into workers and DNS names."""
    words = {role: " ".join(each or ()).replace(",", " ").split() for role, each in pools.items()}
    for word, times in Counter(word for each in words.values() for word in each).items():
        host, _, port = word.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            form = f"{DNS_PREFIX}NAME:PORT" if word.startswith(DNS_PREFIX) else "HOST:PORT"
            raise StartupError(f"A worker's address is {form}, not {word!r}.")
        if times > 1:
            raise StartupError(f"{word} is listed twice. For both phases, use --mixed once.")
    if missing_phase({role: len(each) for role, each in words.items()}):
        raise StartupError("Give --prefill HOST:PORT and --decode HOST:PORT, or --mixed HOST:PORT.")
    fixed: list[WorkerSpec] = []
    dns_pools: list[DnsPool] = []
    for role, each in words.items():
        addresses = [word for word in each if not word.startswith(DNS_PREFIX)]
        fixed += [WorkerSpec(f"{role}-{i}", role, address) for i, address in enumerate(addresses)]
        dns_pools += [_dns_pool(role, word) for word in each if word.startswith(DNS_PREFIX)]
    return WorkerSources(fixed, dns_pools)


def _dns_pool(role: Role, word: str) -> DnsPool:
    host, _, port = word.removeprefix(DNS_PREFIX).rpartition(":")
    if not _DNS_NAME.fullmatch(host):
        raise StartupError(
            f"{host!r} in {word!r} is not a DNS name. Each part between dots is 1 to 63 letters, "
            "digits, hyphens or underscores."
        )
    return DnsPool(role, host, int(port))
