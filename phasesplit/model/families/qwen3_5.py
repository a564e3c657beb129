"""Reads the layers of Qwen 3.5 and 3.6: Gated DeltaNet, with gated attention in every few."""

from dataclasses import replace

from phasesplit.core.errors import StartupError
from phasesplit.core.kv.kv_layout import STATE_STRIP_COLUMNS
from phasesplit.model.hf_config import HfConfig
from phasesplit.model.layer_config import (
    FULL,
    AttentionConfig,
    DeltaNetConfig,
    ExpertsConfig,
    layer_type,
    read_activation,
    read_attention,
    read_experts,
)
from phasesplit.model.rope import Rope, read_rope, rotary_fraction

_LINEAR = "linear_attention"
_LAYER_TYPES = (_LINEAR, FULL)
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MOE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# Only speculative decoding uses the multi-token prediction layers.
WITHOUT_EFFECT = ("mtp_num_hidden_layers",)


def attention(raw: HfConfig, layer: int) -> AttentionConfig | DeltaNetConfig:
    raw.require("attn_output_gate", True)
    raw.require("output_gate_type", "swish", "silu")
    default = _LINEAR if (layer + 1) % raw.size("full_attention_interval") else FULL
    if layer_type(raw, layer, default, _LAYER_TYPES) == _LINEAR:
        return _delta_net(raw)
    rope = _rope(raw)
    return read_attention(
        raw, layer, False, _LAYER_TYPES, rope=rope, qk_norm=True, output_gate=True
    )


def experts(raw: HfConfig, layer: int) -> ExpertsConfig:
    shared_size = raw.size("shared_expert_intermediate_size")
    return read_experts(raw, layer, "moe_intermediate_size", shared_size=shared_size)


def _rope(raw: HfConfig) -> Rope:
    older, newer = raw.get("rope_scaling"), raw.get("rope_parameters")
    params = dict(older or newer or {})
    # Multimodal RoPE has three position axes. For text they are equal, which is plain RoPE.
    for name in ("mrope_section", "mrope_interleaved"):
        params.pop(name, None)
    fraction = rotary_fraction(params.pop("partial_rotary_factor", raw["partial_rotary_factor"]))
    return replace(read_rope(raw, params), rotary_fraction=fraction)


def _delta_net(raw: HfConfig) -> DeltaNetConfig:
    config = DeltaNetConfig(
        key_heads=raw.size("linear_num_key_heads"),
        key_size=raw.size("linear_key_head_dim", maximum=256),
        value_heads=raw.size("linear_num_value_heads"),
        value_size=raw.size("linear_value_head_dim"),
        conv_taps=raw.size("linear_conv_kernel_dim", maximum=16),
        activation=read_activation(raw),
    )
    if config.value_heads % config.key_heads or config.value_size % STATE_STRIP_COLUMNS:
        raise StartupError(
            f"{raw.path}: linear_num_value_heads ({config.value_heads}) must be a multiple of "
            f"linear_num_key_heads ({config.key_heads}), and linear_value_head_dim "
            f"({config.value_size}) a multiple of {STATE_STRIP_COLUMNS}."
        )
    return config
