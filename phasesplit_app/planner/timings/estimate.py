"""Describes a machine that nobody has profiled, from a model's config and a GPU's data sheet."""

from dataclasses import replace

from phasesplit.core.errors import InvalidRequest, StartupError
from phasesplit.core.host.machine import format_bytes
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sharding import MAX_DEGREE, Shard
from phasesplit.engine.settings import EngineSettings, KvCacheDtype, Quantization
from phasesplit.engine.startup.kv_sizing import size_pool
from phasesplit.model.config import ModelConfig, read_config
from phasesplit.model.source import locate
from phasesplit_app.files.tables import plain_name
from phasesplit_app.planner.hardware import (
    GPU_LINK_BYTES_PER_S,
    GPU_STEP_TOKENS,
    MAX_KV_TOKENS,
    USABLE_MEMORY_SHARE,
    Hardware,
    TimesSource,
)
from phasesplit_app.planner.timings.gpus import GPUS
from phasesplit_app.planner.timings.roofline import Roofline

_DEGREES = (1, 2, 4, 8)
_MAX_WEIGHTS_SHARE = 0.75
"""By default, a machine has enough GPUs for the weights to take at most this share of them."""


def estimate_machines(
    model: str, hardware: str, tensor_parallel: int | None, settings: EngineSettings
) -> list[Hardware]:
    """Return the machine of this degree. With no degree, return the default and then the others."""
    name = _gpu_name(hardware)
    config = read_config(locate(model))
    settings.check_model(config)
    if tensor_parallel and tensor_parallel > MAX_DEGREE:
        raise InvalidRequest(f"The degree is {tensor_parallel}. The limit is {MAX_DEGREE}.")
    machines, refusal = [], None
    for degree in [tensor_parallel] if tensor_parallel else _DEGREES:
        try:
            machines.append(
                _machine(model, config, name, replace(settings, tensor_parallel=degree))
            )
        except StartupError as error:
            refusal = error
    if not machines:
        raise InvalidRequest(str(refusal))
    room_bytes = GPUS[name].memory_bytes * USABLE_MEMORY_SHARE * _MAX_WEIGHTS_SHARE
    wanted = settings.weights_bytes(config) / room_bytes
    default = next((each for each in machines if each.tensor_parallel >= wanted), machines[-1])
    return [default, *(each for each in machines if each is not default)]


def _gpu_name(hardware: str) -> str:
    """The size may be left out where the table has only one, as in "H100"."""
    wanted = plain_name(hardware)
    names = [n for n in GPUS if wanted in (plain_name(n), plain_name(n.partition("-")[0]))]
    if len(names) != 1:
        raise InvalidRequest(
            f"Without --profile, the hardware must be one of {', '.join(names or GPUS)}, and not "
            f"{hardware!r}. For any other, run `phasesplit profile` on it."
        )
    return names[0]


def _machine(model: str, config: ModelConfig, name: str, settings: EngineSettings) -> Hardware:
    settings.check_model(config)
    gpu, degree = GPUS[name], settings.tensor_parallel
    usable_bytes = int(gpu.memory_bytes * USABLE_MEMORY_SHARE)
    weights_bytes = settings.weights_bytes(config)
    if (free_bytes := usable_bytes - weights_bytes // degree) <= 0:
        raise StartupError(
            f"The weights take {format_bytes(weights_bytes)}, and {degree} x {name} has room for "
            f"{format_bytes(degree * usable_bytes)}. Use a larger GPU, a higher --tensor-parallel "
            "or --quantization."
        )
    specs = config.layer_specs(config.max_positions)
    value_bytes = 1 if settings.kv_cache_dtype == KvCacheDtype.FP8 else 2
    whole = KvLayout(specs, value_bytes)
    # The last rank has the most heads.
    own = KvLayout(specs, value_bytes, Shard(degree - 1, degree))
    pool = size_pool(own, None, config.max_positions, free_bytes, free_bytes, name)
    rules = whole.rules()
    flags = {"--tensor-parallel": str(degree)} if degree > 1 else {}
    if settings.quantization != Quantization.NONE:
        flags["--quantization"] = str(settings.quantization)
    if settings.kv_cache_dtype != KvCacheDtype.AUTO:
        flags["--kv-cache-dtype"] = str(settings.kv_cache_dtype)
    return Hardware(
        name,
        model,
        Roofline(config, settings, gpu),
        profiled_context_tokens=config.max_positions,
        step_tokens=GPU_STEP_TOKENS,
        kv_tokens=min(pool.blocks // rules.num_groups * BLOCK_TOKENS, MAX_KV_TOKENS),
        kv_token_bytes=sum(len(g.layers) * g.row_bytes for g in whole.groups[: rules.num_groups]),
        link_bytes_per_s=degree * GPU_LINK_BYTES_PER_S,
        price_per_hour=degree * (gpu.price_per_hour or 1),
        tensor_parallel=degree,
        max_model_len=config.max_positions,
        serve_model=model,
        engine_flags=flags,
        kv_windows=rules.windows,
        state_bytes=whole.state_bytes,
        max_sequences=pool.max_sequences,
        step_times_source=TimesSource.ESTIMATE,
        price_is_known=bool(gpu.price_per_hour),
    )
