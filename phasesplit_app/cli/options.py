"""The flags of the commands that start servers."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from phasesplit.engine.settings import Dtype, EngineSettings, KernelChoice, LoadFormat
from phasesplit_app.cli.groups import Group
from router.policy import PolicyName
from router.settings import RouterSettings

_engine = partial(Option, rich_help_panel="Engine")
_router = partial(Option, rich_help_panel="Router")

Model = Annotated[str, Argument(help="A Hugging Face hub name, or a folder.", show_default=False)]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The gRPC port. 0 picks a free one.")]
DrainTimeout = Annotated[
    float, _router(min=0, max=86_400, help="Seconds that requests may run on after SIGTERM.")
]
DRAIN_TIMEOUT_S = 60.0


def _engine_settings(
    device: Annotated[
        str, _engine(help="auto, cpu or cuda. With reference kernels, any torch device.")
    ] = "auto",
    dtype: Annotated[Dtype, _engine(help="For weights and KV. auto is 16 bits.")] = Dtype.AUTO,
    kernels: Annotated[
        KernelChoice, _engine(help="reference is plain torch, and slower.")
    ] = KernelChoice.AUTO,
    load_format: Annotated[
        LoadFormat, _engine(help="dummy makes random weights, and needs only a config.")
    ] = LoadFormat.AUTO,
    max_model_len: Annotated[
        int | None,
        _engine(
            min=3, help="The limit on prompt plus reply, in tokens.", show_default="the model's"
        ),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None,
        _engine(min=1, help="The size of each worker's KV pool.", show_default="from free memory"),
    ] = None,
    step_tokens: Annotated[
        int | None,
        _engine(
            min=1,
            help="The most tokens in one step. Longer prompts go in chunks.",
            show_default="512 on a CPU, 2048 on a GPU",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        _engine(min=1, max=1024, help="CPU threads for each worker.", show_default="a fair share"),
    ] = None,
) -> EngineSettings:
    return EngineSettings(
        device, dtype, kernels, load_format, max_model_len, kv_cache_tokens, step_tokens, threads
    )


def _router_settings(
    host: Host = RouterSettings.host,
    port: Port = RouterSettings.port,
    policy: Annotated[PolicyName, _router(help="How workers are chosen.")] = RouterSettings.policy,
    max_queued: Annotated[
        int, _router(min=1, help="Requests that may wait for room. More are refused.")
    ] = RouterSettings.max_queued,
) -> RouterSettings:
    return RouterSettings(host, port, policy, max_queued)


Engine = Annotated[EngineSettings, Group(_engine_settings)]
Routing = Annotated[RouterSettings, Group(_router_settings)]
