"""Reads the layers of Gemma 4, whose local and global layers have heads of different shapes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phasesplit.core.errors import StartupError
from phasesplit.model.hf_config import HfConfig, refuse_if_on
from phasesplit.model.layer_config import (
    FULL,
    SLIDING,
    AttentionConfig,
    ExpertsConfig,
    MlpConfig,
    PerLayerInputConfig,
    layer_type,
    read_activation,
    read_attention,
    read_experts,
)
from phasesplit.model.rope import read_rope

_PER_LAYER_KEYS = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}
DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
UNIFIED_DEFAULTS = DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
WITHOUT_EFFECT = (
    "global_head_dim",
    "num_global_key_value_heads",
    "vocab_size_per_layer_input",
    "num_experts",
    "top_k_experts",
    "moe_intermediate_size",
    "expert_intermediate_size",
)


def attention(raw: HfConfig, layer: int) -> AttentionConfig:
    # With "vision", only an image's tokens attend both ways, and images are refused.
    raw.require("use_bidirectional_attention", "vision")
    kind, by_kind = _layer_type(raw, layer), raw["rope_parameters"]
    for name in sorted(by_kind.keys() - {SLIDING, FULL}):
        refuse_if_on(f"rope_parameters.{name}", by_kind[name])
    window = raw.size("sliding_window")
    return read_attention(
        raw,
        layer,
        window=window if kind == SLIDING else 0,
        rope=read_rope(raw, by_kind[kind]),
        qk_norm=True,
        value_norm=True,
        score_scale=1.0,
        values_from_keys=bool(raw.get("attention_k_eq_v")) and kind == FULL,
        kv_source=_kv_source(raw, layer),
        **_head_shape(raw, layer, kind),
    )


def mlp(raw: HfConfig, layer: int) -> MlpConfig:
    config = MlpConfig(raw.size("intermediate_size"), read_activation(raw, "hidden_activation"))
    if raw.get("use_double_wide_mlp") and _kv_source(raw, layer) is not None:
        return replace(config, intermediate_size=2 * config.intermediate_size)
    return config


def parallel_experts(raw: HfConfig, layer: int) -> ExpertsConfig | None:
    if not raw.get("enable_moe_block"):
        return None
    activation = read_activation(raw, "hidden_activation")
    return read_experts(raw, layer, "moe_intermediate_size", "top_k_experts", activation=activation)


def unified_model(raw: HfConfig) -> Mapping[str, Any]:
    soft_cap = "final_logit_softcapping"
    return {
        "output_norms": True,
        "layer_scalars": True,
        "embedding_scale": raw.size("hidden_size") ** 0.5,
        "logit_soft_cap": raw.factor(soft_cap) if soft_cap in raw else 0.0,
        "overflows_float16": True,
    }


def model(raw: HfConfig) -> Mapping[str, Any]:
    if not raw.get("hidden_size_per_layer_input"):
        return unified_model(raw)
    config = PerLayerInputConfig(
        raw.size("hidden_size_per_layer_input"),
        raw.size("vocab_size_per_layer_input"),
        read_activation(raw, "hidden_activation"),
    )
    if config.vocab_size < raw.size("vocab_size"):
        raise StartupError(
            f"{raw.path}: vocab_size_per_layer_input must be at least the vocab_size of "
            f"{raw['vocab_size']}, not {config.vocab_size}."
        )
    return {**unified_model(raw), "per_layer_input": config}


def _layer_type(raw: HfConfig, layer: int) -> str:
    kind = layer_type(raw, layer, SLIDING if (layer + 1) % 6 else FULL)
    return FULL if layer == raw["num_hidden_layers"] - 1 else kind  # As transformers does.


def _kv_source(raw: HfConfig, layer: int) -> int | None:
    """The last layers store no KV. Each attends to that of the last storing layer of its type."""
    shared, kind = raw.get("num_kv_shared_layers", 0), _layer_type(raw, layer)
    if layer < (storing := raw["num_hidden_layers"] - shared):
        return None
    for source in reversed(range(storing)):
        if _layer_type(raw, source) == kind:
            return source
    raise StartupError(
        f"{raw.path}: with num_kv_shared_layers set to {shared}, no {kind} layer stores KV."
    )


def _head_shape(raw: HfConfig, layer: int, kind: str) -> dict[str, Any]:
    """The layer's head size and KV heads, if it has its own. Configs come in two formats."""
    given: dict[str, Any] = {}
    if "per_layer_config" in raw:
        given = {int(key): each for key, each in raw["per_layer_config"].items()}.get(layer, {})
    elif kind == FULL:
        given["head_dim"] = raw.size("global_head_dim")
        if raw.get("attention_k_eq_v"):
            given["num_key_value_heads"] = raw.get("num_global_key_value_heads")
    own = HfConfig(raw.path, given, {})
    if others := own.keys() - _PER_LAYER_KEYS.keys():
        raise StartupError(f"A model with {min(others)} in per_layer_config is not supported.")
    return {field: own.size(key) for key, field in _PER_LAYER_KEYS.items() if key in own}
