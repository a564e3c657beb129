"""The supported model families, each described by how it differs from the Llama decoder.

To add a family, add an entry to `FAMILIES`, keyed by its `model_type` in config.json. If it needs a
new feature, also add a field in `layer_config.py` and use it in that block's file in `layers/`.
A family with many differences has its readers in a module of its own in this package.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from phasesplit.core.activations import ClampedSwiglu
from phasesplit.core.errors import StartupError
from phasesplit.model.families import gemma4, qwen3_5
from phasesplit.model.hf_config import HfConfig, refuse_if_on
from phasesplit.model.layer_config import (
    FULL,
    SLIDING,
    AttentionConfig,
    DeltaNetConfig,
    ExpertsConfig,
    MlpConfig,
    layer_type,
    read_attention,
    read_experts,
    read_mlp,
)
from phasesplit.model.rope import read_rope

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    defaults: Settings = field(default_factory=dict)
    """transformers' default values for keys that config.json may omit."""
    attention: Callable[[HfConfig, int], AttentionConfig | DeltaNetConfig] = read_attention
    """Reads the attention settings of the layer with the given index."""
    mlp: Callable[[HfConfig, int], MlpConfig | ExpertsConfig] = read_mlp
    model: Callable[[HfConfig], Settings] = lambda raw: {}
    """Returns the fields of `ModelConfig` that differ from Llama's."""
    parallel_experts: Callable[[HfConfig, int], ExpertsConfig | None] = lambda raw, layer: None
    without_effect: tuple[str, ...] = ()
    """Keys that published configs have, and that have no effect unless a reader above uses them."""
    text_types: tuple[str, ...] = ()
    """For a multimodal model, the `model_type`s that its `text_config` may have, default first.

    That family serves the text. Images are refused, unless `read_vision` knows the encoder.
    """
    alias: str = ""
    """Another architecture name, which transformers leaves in place when it saves a config."""


def _qwen_attention(raw: HfConfig, layer: int, **differences: Any) -> AttentionConfig:
    if not raw.get("use_sliding_window"):
        differences["window"] = 0
    return read_attention(raw, layer, layer >= raw["max_window_layers"], **differences)


def _qwen_model(raw: HfConfig) -> Settings:
    """Dual chunk attention is not implemented, so the context ends where it would begin."""
    dual_chunk = raw.get("dual_chunk_attention_config")
    return (
        {"max_positions": int(dual_chunk["original_max_position_embeddings"])} if dual_chunk else {}
    )


def _qwen3_moe_attention(raw: HfConfig, layer: int) -> AttentionConfig:
    raw.require("use_qk_norm", True)  # Qwen3-Coder's config restates it.
    window: Settings = {} if raw.get("use_sliding_window") else {"window": 0}
    return read_attention(raw, layer, True, qk_norm=True, **window)


def _qwen3_moe_mlp(raw: HfConfig, layer: int) -> MlpConfig | ExpertsConfig:
    renormalize = bool(raw.get("norm_topk_prob"))
    experts = read_experts(raw, layer, "moe_intermediate_size", renormalize=renormalize)
    dense_layers, step = raw.get("mlp_only_layers", ()), raw.size("decoder_sparse_step")
    return read_mlp(raw, layer) if layer in dense_layers or (layer + 1) % step else experts


def _gemma3_attention(raw: HfConfig, layer: int) -> AttentionConfig:
    default = SLIDING if (layer + 1) % raw.size("sliding_window_pattern") else FULL
    slides = layer_type(raw, layer, default) == SLIDING
    by_kind = raw.get("rope_parameters", {})
    for name in sorted(by_kind.keys() - {SLIDING, FULL}):
        refuse_if_on(f"rope_parameters.{name}", by_kind[name])
    # The older format has `rope_scaling` for global layers, and only a base for local ones.
    local = read_rope(raw, by_kind.get(SLIDING) or {}, "rope_local_base_freq")
    global_ = read_rope(raw, raw.get("rope_scaling") or by_kind.get(FULL) or {})
    scale = raw.factor("query_pre_attn_scalar") ** -0.5
    rope = local if slides else global_
    return read_attention(raw, layer, slides, rope=rope, qk_norm=True, score_scale=scale)


def _gemma3_model(raw: HfConfig) -> Settings:
    return {
        "output_norms": True,
        "norm_offset": 1.0,
        "embedding_scale": raw.size("hidden_size") ** 0.5,
        "overflows_float16": True,
    }


def _granite_attention(raw: HfConfig, layer: int) -> AttentionConfig:
    return read_attention(raw, layer, score_scale=raw.factor("attention_multiplier", 1))


def _granite_model(raw: HfConfig) -> Settings:
    # Granite multiplies each block's output by m before the residual add. Keeping the residual
    # divided by m instead costs no operation, since RMSNorm(m x, eps) = RMSNorm(x, eps / m^2).
    multiplier = raw.factor("residual_multiplier", 1)
    return {
        "embedding_scale": raw.factor("embedding_multiplier", 1) / multiplier,
        "norm_eps": raw.factor("rms_norm_eps", 1e-6) / multiplier**2,
        "logit_scale": 1 / raw.factor("logits_scaling", 1),
    }


def _gpt_oss_attention(raw: HfConfig, layer: int) -> AttentionConfig:
    return read_attention(raw, layer, layer % 2 == 0, sinks=True)


def _gpt_oss_mlp(raw: HfConfig, layer: int) -> ExpertsConfig:
    activation = ClampedSwiglu(raw.factor("swiglu_alpha"), raw.factor("swiglu_limit"))
    return read_experts(raw, layer, activation=activation, bias=True, interleaved=True)


_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3 = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16}
    | {"original_max_position_embeddings": 16_384, "mscale": 1, "mscale_all_dim": 1}
    | {"llama_4_scaling_beta": 0.1},
}
_MIXTRAL = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_MOE = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
}
_GEMMA3 = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GPT_OSS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False}
    | {"original_max_position_embeddings": 4096},
}

FAMILIES = {
    "llama": Family("Llama", "LlamaForCausalLM", attention=partial(read_attention, window=0)),
    "mistral": Family("Mistral", "MistralForCausalLM", _MISTRAL),
    "ministral": Family("Ministral", "MinistralForCausalLM", _MISTRAL, alias="MistralForCausalLM"),
    "ministral3": Family("Ministral 3", "Ministral3ForCausalLM", _MINISTRAL3),
    "mistral3": Family(
        "Ministral 3 and Mistral Small 3, text only",
        "Mistral3ForConditionalGeneration",
        text_types=("mistral", "ministral3"),
    ),
    "mixtral": Family("Mixtral", "MixtralForCausalLM", _MIXTRAL, mlp=read_experts),
    "qwen2": Family(
        "Qwen 2.5",
        "Qwen2ForCausalLM",
        _QWEN,
        partial(_qwen_attention, qkv_bias=True, out_bias=False),
        model=_qwen_model,
    ),
    "qwen3": Family(
        "Qwen 3",
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        partial(_qwen_attention, qk_norm=True),
    ),
    "qwen3_moe": Family(
        "Qwen 3 MoE",
        "Qwen3MoeForCausalLM",
        _QWEN3_MOE,
        _qwen3_moe_attention,
        _qwen3_moe_mlp,
        _qwen_model,
        without_effect=("max_window_layers", "intermediate_size"),
    ),
    "qwen3_5_text": Family(
        "Qwen 3.5 and 3.6",
        "Qwen3_5ForCausalLM",
        qwen3_5.DEFAULTS,
        qwen3_5.attention,
        model=lambda raw: {"norm_offset": 1.0},
        without_effect=qwen3_5.WITHOUT_EFFECT,
    ),
    "qwen3_5": Family(
        "Qwen 3.5 and 3.6, text only",
        "Qwen3_5ForConditionalGeneration",
        text_types=("qwen3_5_text",),
    ),
    "qwen3_5_moe_text": Family(
        "Qwen 3.5 and 3.6 MoE",
        "Qwen3_5MoeForCausalLM",
        qwen3_5.MOE_DEFAULTS,
        qwen3_5.attention,
        qwen3_5.experts,
        lambda raw: {"norm_offset": 1.0},
        without_effect=(*qwen3_5.WITHOUT_EFFECT, "intermediate_size", "norm_topk_prob"),
    ),
    "qwen3_5_moe": Family(
        "Qwen 3.5 and 3.6 MoE, text only",
        "Qwen3_5MoeForConditionalGeneration",
        text_types=("qwen3_5_moe_text",),
    ),
    "granitemoe": Family(
        "Granite MoE",
        "GraniteMoeForCausalLM",
        {"num_experts_per_tok": 2},
        _granite_attention,
        read_experts,
        _granite_model,
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "GptOssForCausalLM",
        _GPT_OSS,
        _gpt_oss_attention,
        _gpt_oss_mlp,
        without_effect=("experts_per_token",),
    ),
    "gemma3_text": Family(
        "Gemma 3",
        "Gemma3ForCausalLM",
        _GEMMA3,
        _gemma3_attention,
        partial(read_mlp, activation_key="hidden_activation"),
        _gemma3_model,
        without_effect=("hidden_act",),
    ),
    "gemma3": Family(
        "Gemma 3 with images",
        "Gemma3ForConditionalGeneration",
        {"mm_tokens_per_image": 256, "image_token_index": 262_144}
        | {"boi_token_index": 255_999, "eoi_token_index": 256_000},
        text_types=("gemma3_text",),
    ),
    "gemma4_text": Family(
        "Gemma 4",
        "Gemma4ForCausalLM",
        gemma4.DEFAULTS,
        gemma4.attention,
        gemma4.mlp,
        gemma4.model,
        gemma4.parallel_experts,
        gemma4.WITHOUT_EFFECT,
    ),
    "gemma4": Family(
        "Gemma 4, text only", "Gemma4ForConditionalGeneration", text_types=("gemma4_text",)
    ),
    "gemma4_unified_text": Family(
        "Gemma 4 Unified",
        "Gemma4UnifiedForCausalLM",
        gemma4.UNIFIED_DEFAULTS,
        gemma4.attention,
        gemma4.mlp,
        gemma4.unified_model,
        without_effect=gemma4.WITHOUT_EFFECT,
    ),
    "gemma4_unified": Family(
        "Gemma 4 Unified, text only",
        "Gemma4UnifiedForConditionalGeneration",
        text_types=("gemma4_unified_text",),
    ),
    "idefics3": Family(
        "SmolVLM",
        "Idefics3ForConditionalGeneration",
        {"scale_factor": 2, "image_token_id": 128_257},
        text_types=("llama",),
    ),
}


def family_of(raw: Settings) -> Family:
    kind, named = raw.get("model_type"), raw.get("architectures")
    family = FAMILIES.get(str(kind))
    if family is None or named not in (None, [family.architecture], [family.alias]):
        found = f"{named} with the model_type {kind!r}" if named else f"of the model_type {kind!r}"
        listed = ", ".join(
            f"{each.architecture} ({key}: {each.name})" for key, each in FAMILIES.items()
        )
        raise StartupError(f"The architecture {found} is not supported. Use one of: {listed}.")
    return family
