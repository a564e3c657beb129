"""The engine and router flags, shared by the commands that start a server."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from phasesplit.core.sharding import MAX_DEGREE
from phasesplit.engine.settings import (
    DEFAULT_KV_CACHE_DIR_GB,
    Dtype,
    EngineSettings,
    KernelChoice,
    KvCacheDtype,
    KvTransportChoice,
    LoadFormat,
    Quantization,
)
from phasesplit_app.cli.groups import Group
from router.scheduling.cluster_state import Slo
from router.scheduling.policies import PolicyName
from router.settings import MAX_CHAT_TEMPLATE_BYTES, MAX_FRONTENDS, Ports, RouterSettings

_engine = partial(Option, rich_help_panel="Engine")
_port = partial(Option, min=0, max=65535)
_router = partial(Option, rich_help_panel="Router")

Model = Annotated[
    str, Argument(help="A Hugging Face hub name, a folder or a .gguf file.", show_default=False)
]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, _port(help="The gRPC port. 0 picks a free one.")]
DrainTimeout = Annotated[
    float, _router(min=0, max=86_400, help="Seconds for requests to finish after SIGTERM.")
]
DRAIN_TIMEOUT_S = 60.0


def _check_gigabytes(value: float) -> float:
    if not 0 <= value <= 1e6:  # NaN fails this too.
        raise BadParameter(f"Must be from 0 to 1000000 GB, not {value}.")
    return value


_tier_size = partial(_engine, callback=_check_gigabytes, metavar="GB")


def _engine_settings(
    device: Annotated[
        str, _engine(help="auto, cpu or cuda. With reference kernels, any torch device.")
    ] = "auto",
    dtype: Annotated[Dtype, _engine(help="For weights and KV. auto is 16-bit.")] = Dtype.AUTO,
    quantization: Annotated[
        Quantization, _engine(help="Quantize the weights at load time.")
    ] = Quantization.NONE,
    kv_cache_dtype: Annotated[
        KvCacheDtype, _engine(help="fp8 halves the KV's memory and transfer.")
    ] = KvCacheDtype.AUTO,
    kernels: Annotated[
        KernelChoice, _engine(help="reference is plain torch, and slower.")
    ] = KernelChoice.AUTO,
    load_format: Annotated[
        LoadFormat, _engine(help="dummy uses random weights, and needs only config.json.")
    ] = LoadFormat.AUTO,
    max_model_len: Annotated[
        int | None,
        _engine(min=3, help="The most tokens in prompt plus output.", show_default="the model's"),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None,
        _engine(min=1, help="Each worker's KV cache size.", show_default="from free memory"),
    ] = None,
    step_tokens: Annotated[
        int | None,
        _engine(
            min=1,
            help="The token budget of one step. Longer prompts use chunked prefill.",
            show_default="512 on a CPU, 2048 on a GPU",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        _engine(
            min=1,
            max=1024,
            help="A fixed number of CPU threads for each worker, or for each of its ranks.",
            show_default="its share of the cores, plus those of idle workers",
        ),
    ] = None,
    kv_transport: Annotated[
        KvTransportChoice,
        _engine(help="direct moves KV through shared memory or TCP sockets, not gRPC."),
    ] = KvTransportChoice.GRPC,
    tensor_parallel: Annotated[
        int,
        _engine(min=1, max=MAX_DEGREE, help="Shard each worker over this many GPUs or processes."),
    ] = 1,
    speculation: Annotated[
        bool, _engine(help="Speculative decoding, with drafts from the request's own tokens.")
    ] = True,
    kv_cache_dir: Annotated[
        Path | None,
        _engine(metavar="DIR", help="Also keep the prefix cache in this folder, on each host."),
    ] = None,
    kv_cache_dir_gb: Annotated[
        float, _tier_size(help="The most that --kv-cache-dir holds.")
    ] = DEFAULT_KV_CACHE_DIR_GB,
) -> EngineSettings:
    return EngineSettings(
        device,
        dtype,
        quantization,
        kernels,
        load_format,
        max_model_len,
        kv_cache_tokens,
        step_tokens,
        threads,
        kv_transport,
        kv_cache_dtype,
        tensor_parallel=tensor_parallel,
        speculation=speculation,
        kv_cache_dir=kv_cache_dir and kv_cache_dir.expanduser().absolute(),
        kv_cache_dir_gb=kv_cache_dir_gb,
    )


def _check_seconds(value: float | None) -> float | None:
    if value is not None and not 0.001 <= value <= 86_400:  # NaN fails this too.
        raise BadParameter(f"Must be from 0.001 to 86400 seconds, not {value}.")
    return value


def _read_chat_template(path: Path) -> str:
    """The file is read here, because the router may run on another node."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CHAT_TEMPLATE_BYTES + 1)
        if len(data) > MAX_CHAT_TEMPLATE_BYTES:
            problem = f"is larger than the limit of {MAX_CHAT_TEMPLATE_BYTES} bytes"
        elif (text := data.decode("utf-8-sig")).strip():
            return text
        else:
            problem = "is empty"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text"
    raise BadParameter(f"{path} {problem}.", param_hint="--chat-template")


def _router_settings(default_port: int, logs: bool, default_itl_s: float = 0) -> Group:
    """Return the router's flag group, with defaults that differ between `serve` and `batch`."""
    slo_flag = partial(_router, callback=_check_seconds, metavar="SECONDS")
    shown_itl = f"{default_itl_s:g}" if default_itl_s else "from warm-up"

    def build(
        host: Host = RouterSettings.host,
        port: Port = default_port,
        http_port: Annotated[
            int | None, _port(help="The HTTP port.", show_default="8000, or 0 with --port 0")
        ] = None,
        policy: Annotated[
            PolicyName, _router(help="The routing policy, which picks each request's workers.")
        ] = RouterSettings.policy,
        ttft: Annotated[
            float | None,
            slo_flag(help="The adaptive policy's TTFT SLO.", show_default="from warm-up"),
        ] = None,
        token_gap: Annotated[
            float | None,
            slo_flag(help="The adaptive policy's ITL SLO.", show_default=shown_itl),
        ] = None,
        prefix_cache: Annotated[bool, _router(help="Enable the prefix cache.")] = True,
        max_queued: Annotated[
            int, _router(min=1, help="The queue's size. Requests beyond it are refused.")
        ] = RouterSettings.max_queued,
        served_model_name: Annotated[
            list[str] | None, _router(help="The model's name in the API. May be repeated.")
        ] = None,
        chat_template: Annotated[
            Path | None,
            _router(metavar="FILE", help="A Jinja chat template.", show_default="the model's"),
        ] = None,
        log_requests: Annotated[bool, _router(help="Log each request as a JSON line.")] = logs,
        frontends: Annotated[
            int,
            _router(
                min=0,
                max=MAX_FRONTENDS,
                help="Serve the APIs from this many processes. With 0, the router is one process.",
            ),
        ] = 0,
    ) -> RouterSettings:
        ports = Ports(port, (port and Ports().http) if http_port is None else http_port)
        names = tuple(served_model_name or ())
        if (ttft or token_gap) and policy is not PolicyName.ADAPTIVE:
            raise BadParameter(f"--ttft and --token-gap need --policy adaptive, not {policy}.")
        if frontends and sys.platform != "linux":
            raise BadParameter("--frontends needs Linux (SO_REUSEPORT).")
        slo = Slo(ttft or 0, token_gap or default_itl_s)
        template = _read_chat_template(chat_template) if chat_template else ""
        return RouterSettings(
            host,
            ports,
            policy,
            max_queued,
            names,
            log_requests,
            slo,
            prefix_cache,
            template,
            frontends,
        )

    return Group(build)


Engine = Annotated[EngineSettings, Group(_engine_settings)]
Routing = Annotated[RouterSettings, _router_settings(Ports().grpc, logs=True)]
# Nobody reads a batch job's streams, so a loose ITL SLO allows larger steps and more throughput.
BatchRouting = Annotated[RouterSettings, _router_settings(0, logs=False, default_itl_s=2)]
