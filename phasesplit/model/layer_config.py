"""The settings of one decoder layer, and readers for the keys that most families share.

A reader's keyword arguments are what a family does differently from Llama.
"""

from dataclasses import dataclass
from typing import Any

from phasesplit.core.activations import Activation, GatedActivation
from phasesplit.core.errors import StartupError
from phasesplit.model.hf_config import HfConfig
from phasesplit.model.rope import Rope, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    window: int
    """The sliding window in tokens, or 0 for full attention."""
    rope: Rope
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool = False
    """Each query and key head is RMS-normalized before RoPE (Qwen 3, Gemma 3)."""
    score_scale: float | None = None
    """The factor on attention scores, if it is not 1 / sqrt(head size)."""
    sinks: bool = False
    """Each head has a learned score that joins the softmax and has no value (gpt-oss)."""

    def parameters(self, hidden_size: int, active: bool) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_size * hidden_size


@dataclass(frozen=True)
class MlpConfig:
    intermediate_size: int
    activation: GatedActivation
    bias: bool = False

    def parameters(self, hidden_size: int, active: bool) -> int:
        return 3 * self.intermediate_size * hidden_size


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of experts: a router sends each token to `top_k` of the `experts` MLPs."""

    experts: int
    top_k: int
    intermediate_size: int
    activation: GatedActivation
    renormalize: bool = True
    """The chosen experts' weights sum to 1. Otherwise they keep their share of the softmax."""
    bias: bool = False
    """The router and the experts have biases."""
    interleaved: bool = False
    """Weights are stored as [inputs, outputs], with gate and up columns alternating (gpt-oss)."""

    def parameters(self, hidden_size: int, active: bool) -> int:
        experts = self.top_k if active else self.experts
        return (self.experts + 3 * experts * self.intermediate_size) * hidden_size


@dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig
    mlp: MlpConfig | ExpertsConfig


def read_attention(
    raw: HfConfig, layer: int, slides: bool = True, **differences: Any
) -> AttentionConfig:
    """`slides` says whether the layer uses `sliding_window`, if there are no `layer_types`."""
    heads, bias = raw.size("num_attention_heads"), bool(raw.get("attention_bias"))
    window = raw.size("sliding_window") if raw.get("sliding_window") else 0
    fields: dict[str, Any] = {
        "heads": heads,
        "kv_heads": raw.size("num_key_value_heads", heads),
        "head_size": raw.size("head_dim", raw.size("hidden_size") // heads),
        "window": window if is_sliding(raw, layer, slides) else 0,
        "rope": differences.get("rope") or read_rope(raw),
        "qkv_bias": bias,
        "out_bias": bias,
    }
    config = AttentionConfig(**fields | differences)
    if config.qk_norm:
        raw.get("use_qk_norm")  # Qwen3-Coder's config restates it. Reading it accepts it.
    if config.heads % config.kv_heads or config.head_size % 2:
        raise StartupError(
            f"{raw.path}: the {config.heads} heads must be a multiple of the {config.kv_heads} "
            f"key-value heads, and their size of {config.head_size} must be even."
        )
    return config


def is_sliding(raw: HfConfig, layer: int, default: bool) -> bool:
    if (kinds := raw.get("layer_types")) is None:
        return default
    if len(kinds) != (layers := raw["num_hidden_layers"]) or kinds[layer] not in (SLIDING, FULL):
        raise StartupError(f"{raw.path}: layer_types must be {layers} of {SLIDING} and {FULL}.")
    return bool(kinds[layer] == SLIDING)


def read_mlp(raw: HfConfig, layer: int, activation_key: str = "hidden_act") -> MlpConfig:
    activation = read_activation(raw, activation_key)
    return MlpConfig(raw.size("intermediate_size"), activation, bool(raw.get("mlp_bias")))


def read_experts(
    raw: HfConfig, layer: int, size_key: str = "intermediate_size", **differences: Any
) -> ExpertsConfig:
    # transformers treats the two keys as one, and may save either.
    given = [key for key in ("num_local_experts", "num_experts") if key in raw]
    experts = raw.size(given[0] if given else "num_local_experts", maximum=MAX_EXPERTS)
    fields: dict[str, Any] = {
        "experts": experts,
        "top_k": raw.size("num_experts_per_tok", maximum=experts),
        "intermediate_size": raw.size(size_key),
        "activation": read_activation(raw),
    }
    return ExpertsConfig(**fields | differences)


def read_activation(raw: HfConfig, key: str = "hidden_act") -> Activation:
    if (name := raw.get(key, "silu")) not in list(Activation):
        raise StartupError(
            f"The activation {name!r} is not supported, only {', '.join(Activation)}."
        )
    return Activation(name)
