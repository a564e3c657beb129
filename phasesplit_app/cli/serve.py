"""`phasesplit serve`: a whole server from one command."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from phasesplit import AsyncClient, InvalidRequest
from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import Dtype, EngineSettings, KernelChoice, LoadFormat
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.rpc.channels import DEFAULT_ADDRESS, check_port_free, join_address
from phasesplit_app.cli import options
from phasesplit_app.cli.signals import interrupt_on_stop_signals, run_until_stopped
from phasesplit_app.cli.terminal import announce_ready, describe, say, stage
from phasesplit_app.cluster.embedded import embedded_ray
from phasesplit_app.cluster.seats import Seat, embedded_seats
from router.ledger import Role
from router.settings import RouterSettings

_QUESTION = "What is the capital of France?"
_OPENING = "The capital of France is"


def serve(
    model: options.Model,
    prefill: Annotated[int, Option(min=0, help="Workers that compute prompts.")] = 1,
    decode: Annotated[int, Option(min=0, help="Workers that generate.")] = 1,
    mixed: Annotated[int, Option(min=0, help="Workers that do both.")] = 0,
    host: options.Host = RouterSettings.host,
    port: options.Port = RouterSettings.port,
    policy: options.Policy = RouterSettings.policy,
    max_queued: options.MaxQueued = RouterSettings.max_queued,
    device: options.Device = "auto",
    dtype: options.Dtype = Dtype.AUTO,
    kernels: options.Kernels = KernelChoice.AUTO,
    load_format: options.LoadFormat = LoadFormat.AUTO,
    max_model_len: options.MaxModelLen = None,
    kv_cache_tokens: options.KvCacheTokens = None,
    step_tokens: options.StepTokens = None,
    threads: options.Threads = None,
) -> None:
    """Start Ray, the workers and the router, and serve MODEL until Ctrl-C."""
    if not mixed and not (prefill and decode):
        raise StartupError(
            f"--prefill {prefill} --decode {decode} leaves a phase with no worker. "
            "Give each at least 1, or add --mixed 1."
        )
    pools = {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed}
    workers = sum(pools.values())
    engine = EngineSettings(
        device=device,
        dtype=dtype,
        kernels=kernels,
        load_format=load_format,
        max_model_len=max_model_len,
        kv_cache_tokens=kv_cache_tokens,
        step_tokens=step_tokens,
        threads=threads,
    )
    interrupt_on_stop_signals()
    check_port_free(host, port)
    folder = source.locate(model)
    config = read_config(folder)
    engine.context_tokens(config)
    say("Starting Ray ...")
    with embedded_ray(actors=workers + 1) as gpus:
        seats = embedded_seats(workers, gpus, device)
        if seats[0].device == "cpu":
            engine.check_host_memory(config, workers)
        if load_format != LoadFormat.DUMMY:
            with stage(f"Fetching the weights of {model}"):
                source.fetch_weights(model, folder)
        router = RouterSettings(host, port, policy, max_queued)
        run_until_stopped(_deploy(str(folder), model, pools, seats, engine, router))
        say("Stopping ...")


async def _deploy(
    folder: str,
    name: str,
    pools: dict[Role, int],
    seats: list[Seat],
    engine: EngineSettings,
    router: RouterSettings,
) -> None:
    from phasesplit_app.cluster.deployment import Deployment  # Ray may be imported only now.

    with stage("Loading the model (the first start on a machine also compiles kernels)"):
        deployment = Deployment(folder, name, pools, seats, engine, router)
        port = await deployment.start(on_ready=lambda actor: say(f"  {actor} is up"))
    address = join_address(router.host, port)
    await _show_first_request(address)
    flag = "" if address == DEFAULT_ADDRESS else f" --address {address}"
    command = _command_name()
    say("\nCtrl-C stops the server. In another terminal, try:")
    for example in ("chat", f'generate "{_OPENING}"', "status"):
        say(f"  {command} {example}{flag}", style="bold")
    announce_ready(address)
    await deployment.supervise()


async def _show_first_request(address: str) -> None:
    """Use the richest prompt that the model's tokenizer and length allow."""
    conversation = [{"role": "user", "content": _QUESTION}]
    async with AsyncClient(address) as client:
        try:
            shown = _QUESTION
            reply = await client.chat(conversation, max_tokens=12, min_tokens=2, temperature=0)
        except InvalidRequest:
            try:
                shown = _OPENING
                reply = await client.generate(shown, max_tokens=8, min_tokens=2, temperature=0)
            except InvalidRequest:
                shown = "[0]"
                reply = await client.generate([0], max_tokens=2, ignore_eos=True, temperature=0)
    say(f"First request: {shown}\n  {reply.text.strip() or reply.token_ids}")
    say(f"  {describe(reply)}", style="dim")


def _command_name() -> str:
    """What runs this program in a fresh terminal, where no virtual environment is active."""
    if Path(sys.argv[0]).name == "__main__.py":
        return f"{shlex.quote(sys.executable)} -m phasesplit_app"
    return "phasesplit" if shutil.which("phasesplit") == sys.argv[0] else shlex.quote(sys.argv[0])
