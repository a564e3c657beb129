"""The settings of one decoder layer, and readers for the keys that most families share.

A reader's keyword arguments are what a family does differently from Llama.
"""

from dataclasses import dataclass
from typing import Any

from phasesplit.core.activations import Activation, GatedActivation
from phasesplit.core.errors import StartupError
from phasesplit.core.kv.kv_layout import KvSpec, LayerSpec, StateSpec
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
    output_gate: bool = False
    """The heads' outputs are multiplied by the sigmoid of another projection (Qwen 3.5)."""
    value_norm: bool = False
    """With `qk_norm`, each value head is RMS-normalized too, without weights (Gemma 4)."""
    values_from_keys: bool = False
    """The key projection gives the values too. Norms and RoPE then make them differ (Gemma 4)."""
    kv_source: int | None = None
    """The earlier layer whose KV this one attends to, if it has none of its own (Gemma 4)."""

    @property
    def kv_projections(self) -> str:
        """The first letters of the key and value projections that the checkpoint has."""
        return "" if self.kv_source is not None else "k" if self.values_from_keys else "kv"

    def parameters(self, hidden_size: int, active: bool) -> int:
        heads = (2 + self.output_gate) * self.heads + len(self.kv_projections) * self.kv_heads
        return heads * self.head_size * hidden_size

    def cached(self, max_tokens: int) -> LayerSpec:
        """A window that no sequence outgrows counts as full attention."""
        window = self.window if self.window < max_tokens else 0
        return KvSpec(self.kv_heads, self.head_size, window) if self.kv_source is None else None


@dataclass(frozen=True)
class DeltaNetConfig:
    """Gated DeltaNet. Queries have the keys' shape, and several value heads may share them."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_taps: int
    """The number of tokens that the causal convolution over queries, keys and values spans."""
    activation: Activation

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def parameters(self, hidden_size: int, active: bool) -> int:
        rows = self.conv_channels + 2 * self.value_heads * (self.value_size + 1)
        return rows * hidden_size + self.conv_taps * self.conv_channels

    def cached(self, max_tokens: int) -> StateSpec:
        """A head here is a key head, with its value heads. `DeltaNet` describes the sections."""
        values = self.value_heads // self.key_heads * self.value_size
        history = (self.key_size, self.key_size, values) * (self.conv_taps - 1)
        return StateSpec(self.key_heads, (*history, self.key_size * values))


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
    shared_size: int = 0
    """The intermediate size of an expert that every token uses, behind a gate (Qwen 3.5)."""

    def parameters(self, hidden_size: int, active: bool) -> int:
        experts = self.top_k if active else self.experts
        shared = 3 * self.shared_size + bool(self.shared_size)
        return (self.experts + 3 * experts * self.intermediate_size + shared) * hidden_size


@dataclass(frozen=True)
class PerLayerInputConfig:
    """Per-layer embeddings: each token has a small embedding for every layer (Gemma 4)."""

    size: int
    vocab_size: int
    activation: Activation

    def parameters(self, hidden_size: int, active: bool) -> int:
        """The count for one layer. A token reads only one row of the table."""
        return (3 * hidden_size + (1 if active else self.vocab_size)) * self.size


@dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig | DeltaNetConfig
    mlp: MlpConfig | ExpertsConfig
    parallel_experts: ExpertsConfig | None = None
    """Experts with their own norms, whose output is added to the dense MLP's (Gemma 4)."""


def read_attention(
    raw: HfConfig,
    layer: int,
    slides: bool = True,
    layer_types: tuple[str, str] = (SLIDING, FULL),
    **differences: Any,
) -> AttentionConfig:
    """`slides` says whether the layer uses `sliding_window`, if there are no `layer_types`."""
    heads, bias = raw.size("num_attention_heads"), bool(raw.get("attention_bias"))
    window = raw.size("sliding_window") if raw.get("sliding_window") else 0
    slides = layer_type(raw, layer, SLIDING if slides else FULL, layer_types) == SLIDING
    fields: dict[str, Any] = {
        "heads": heads,
        "kv_heads": raw.size("num_key_value_heads", heads),
        "head_size": raw.size("head_dim", raw.size("hidden_size") // heads),
        "window": window if slides else 0,
        "rope": differences.get("rope") or read_rope(raw),
        "qkv_bias": bias,
        "out_bias": bias,
    }
    config = AttentionConfig(**fields | differences)
    if config.heads % config.kv_heads or config.head_size % 2:
        raise StartupError(
            f"{raw.path}: the {config.heads} heads must be a multiple of the {config.kv_heads} "
            f"key-value heads, and their size of {config.head_size} must be even."
        )
    if not config.rope.rotated_pairs(config.head_size):
        raise StartupError(
            f"{raw.path}: a partial_rotary_factor of {config.rope.rotary_fraction} rotates nothing "
            f"in heads of {config.head_size}."
        )
    return config


def layer_type(
    raw: HfConfig, layer: int, default: str, allowed: tuple[str, str] = (SLIDING, FULL)
) -> str:
    if (kinds := raw.get("layer_types")) is None:
        return default
    if len(kinds) != (layers := raw["num_hidden_layers"]) or kinds[layer] not in allowed:
        raise StartupError(f"{raw.path}: layer_types must be {layers} of {' and '.join(allowed)}.")
    return str(kinds[layer])


def read_mlp(raw: HfConfig, layer: int, activation_key: str = "hidden_act") -> MlpConfig:
    activation = read_activation(raw, activation_key)
    return MlpConfig(raw.size("intermediate_size"), activation, bool(raw.get("mlp_bias")))


def read_experts(
    raw: HfConfig,
    layer: int,
    size_key: str = "intermediate_size",
    top_k_key: str = "num_experts_per_tok",
    **differences: Any,
) -> ExpertsConfig:
    # transformers treats the two keys as one, and may save either.
    given = [key for key in ("num_local_experts", "num_experts") if key in raw]
    experts = raw.size(given[0] if given else "num_local_experts", maximum=MAX_EXPERTS)
    fields: dict[str, Any] = {
        "experts": experts,
        "top_k": raw.size(top_k_key, maximum=experts),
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
