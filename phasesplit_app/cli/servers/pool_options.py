"""The flags for one pool: its engine's settings, and the size to which it is autoscaled."""

from functools import partial
from typing import Annotated, Any

from typer import Option

from phasesplit.core.sharding import MAX_DEGREE
from phasesplit_app.cli.groups import Group
from phasesplit_app.cluster.placement import MAX_WORKERS
from router.scheduling.autoscaling.autoscaler import MIN_WINDOW_S, WINDOW_S
from router.scheduling.worker_state import Role
from router.workers.pools import AutoscaleSettings

_pool = partial(Option, min=1, rich_help_panel="Engine, for one pool", show_default=False)
_Degree = Annotated[int | None, _pool(max=MAX_DEGREE, help="Overrides --tensor-parallel.")]
_StepTokens = Annotated[int | None, _pool(help="Overrides --step-tokens.")]
_KvCacheTokens = Annotated[int | None, _pool(help="Overrides --kv-cache-tokens.")]
_autoscaling = partial(Option, rich_help_panel="Autoscaling")
_max_size = partial(_autoscaling, min=0, max=MAX_WORKERS, show_default="a fixed size")
_MAX_WINDOW_S = 3600

PoolChanges = dict[Role, dict[str, Any]]
"""For each pool, the fields of `EngineSettings` that it overrides."""


def _pool_changes(
    prefill_tensor_parallel: _Degree = None,
    decode_tensor_parallel: _Degree = None,
    prefill_step_tokens: _StepTokens = None,
    decode_step_tokens: _StepTokens = None,
    prefill_kv_cache_tokens: _KvCacheTokens = None,
    decode_kv_cache_tokens: _KvCacheTokens = None,
) -> PoolChanges:
    def given(*values: int | None) -> dict[str, Any]:
        names = ("tensor_parallel", "step_tokens", "kv_cache_tokens")
        return {name: value for name, value in zip(names, values, strict=True) if value}

    return {
        Role.PREFILL: given(prefill_tensor_parallel, prefill_step_tokens, prefill_kv_cache_tokens),
        Role.DECODE: given(decode_tensor_parallel, decode_step_tokens, decode_kv_cache_tokens),
    }


PoolFlags = Annotated[PoolChanges, Group(_pool_changes)]


def _autoscale(
    max_prefill: Annotated[
        int | None, _max_size(help="Autoscale the prefill pool, from --prefill up to this size.")
    ] = None,
    max_decode: Annotated[
        int | None, _max_size(help="Autoscale the decode pool, from --decode up to this size.")
    ] = None,
    autoscale_window: Annotated[
        float,
        _autoscaling(
            min=MIN_WINDOW_S, max=_MAX_WINDOW_S, help="Seconds over which the load is averaged."
        ),
    ] = WINDOW_S,
) -> AutoscaleSettings:
    given = {Role.PREFILL: max_prefill, Role.DECODE: max_decode}
    max_sizes = {role: size for role, size in given.items() if size is not None}
    return AutoscaleSettings(max_sizes, autoscale_window)


AutoscaleFlags = Annotated[AutoscaleSettings, Group(_autoscale)]
