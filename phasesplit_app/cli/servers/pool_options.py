"""The engine flags that may differ between the prefill and decode pools."""

from functools import partial
from typing import Annotated, Any

from typer import Option

from phasesplit.core.sharding import MAX_DEGREE
from phasesplit_app.cli.groups import Group
from router.scheduling.cluster_state import Role

_pool = partial(Option, min=1, rich_help_panel="Engine, for one pool", show_default=False)
_Degree = Annotated[int | None, _pool(max=MAX_DEGREE, help="Overrides --tensor-parallel.")]
_StepTokens = Annotated[int | None, _pool(help="Overrides --step-tokens.")]
_KvCacheTokens = Annotated[int | None, _pool(help="Overrides --kv-cache-tokens.")]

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
