"""`phasesplit worker` and `phasesplit router`: one process each, with no Ray."""

import asyncio
from typing import Annotated

from typer import Option

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import Dtype, EngineSettings, KernelChoice, LoadFormat
from phasesplit.rpc.channels import check_port_free, join_address
from phasesplit_app.cli import options
from phasesplit_app.cli.signals import run_until_stopped
from phasesplit_app.cli.terminal import announce_ready, say, stage
from router.ledger import Role
from router.settings import RouterSettings

WORKER_PORT = 50061

Addresses = Annotated[
    list[str] | None,
    Option(metavar="HOST:PORT", help="A worker of this pool. Repeat it, or use commas."),
]


def worker(
    model: options.Model,
    host: options.Host = "127.0.0.1",
    port: options.Port = WORKER_PORT,
    device: options.Device = "auto",
    dtype: options.Dtype = Dtype.AUTO,
    kernels: options.Kernels = KernelChoice.AUTO,
    load_format: options.LoadFormat = LoadFormat.AUTO,
    max_model_len: options.MaxModelLen = None,
    kv_cache_tokens: options.KvCacheTokens = None,
    step_tokens: options.StepTokens = None,
    threads: options.Threads = None,
    memory_share: Annotated[
        float, Option(min=0.01, max=1, help="This worker's part of a device that several share.")
    ] = 1.0,
) -> None:
    """Run one worker without Ray. The router gives it its role."""
    check_port_free(host, port)
    settings = EngineSettings(
        device=device,
        dtype=dtype,
        kernels=kernels,
        load_format=load_format,
        max_model_len=max_model_len,
        kv_cache_tokens=kv_cache_tokens,
        step_tokens=step_tokens,
        threads=threads,
        memory_share=memory_share,
    )
    with stage(f"Loading {model}"):
        from phasesplit.engine.loading import load_engine
        from phasesplit_app.worker import Worker

        engine = load_engine(model, settings)
    say(engine.describe())

    async def run() -> None:
        server = Worker(engine, host, port)
        announce_ready(join_address(host, server.port))
        await server.run()

    run_until_stopped(run())


def router(
    model: options.Model,
    prefill: Addresses = None,
    decode: Addresses = None,
    mixed: Addresses = None,
    host: options.Host = RouterSettings.host,
    port: options.Port = RouterSettings.port,
    policy: options.Policy = RouterSettings.policy,
    max_queued: options.MaxQueued = RouterSettings.max_queued,
) -> None:
    """Run the router without Ray, in front of workers at known addresses."""
    members = _members({Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed})
    check_port_free(host, port)

    async def run() -> None:
        with stage(f"Loading the tokenizer of {model}"):
            from router.server import Router

            server = Router(model, RouterSettings(host, port, policy, max_queued))
        serving = asyncio.create_task(server.run())
        try:
            with stage("Waiting for " + ", ".join(address for _, _, address in members)):
                for member in members:
                    await server.links.set_worker(*member)
                await server.wait_until_ready()
            announce_ready(join_address(host, server.port))
            await asyncio.shield(serving)
        finally:
            serving.cancel()
            await asyncio.wait([serving])

    run_until_stopped(run())


def _members(pools: dict[Role, list[str] | None]) -> list[tuple[str, Role, str]]:
    members = [
        (f"{role}-{index}", role, address)
        for role, values in pools.items()
        for index, address in enumerate(" ".join(values or ()).replace(",", " ").split())
    ]
    addresses = [address for _, _, address in members]
    for _, role, address in members:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise StartupError(f"--{role} takes a worker's HOST:PORT, not {address!r}.")
        if addresses.count(address) > 1:
            raise StartupError(f"{address} is listed twice. For both phases, use --mixed once.")
    roles = {role for _, role, _ in members}
    if Role.MIXED not in roles and len(roles) < 2:
        raise StartupError("Give --prefill HOST:PORT and --decode HOST:PORT, or --mixed HOST:PORT.")
    return members
