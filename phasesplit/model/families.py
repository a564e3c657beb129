"""The supported model families, each described by how it differs from the Llama decoder.

To add a family, add an entry to `FAMILIES`, keyed by its `model_type` in config.json. If it needs a
new feature, also add a field to `ModelConfig` and use it in `decoder.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from phasesplit.core.errors import StartupError

HfConfig = Mapping[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    defaults: HfConfig = field(default_factory=dict)
    """transformers' default values for keys that config.json may omit."""
    normalize: Callable[[HfConfig], HfConfig] = lambda raw: {}
    """Returns overrides that express the family's config in the keys that `read_config` reads."""
    text_type: str = ""
    """For a multimodal model, the `model_type` of the decoder in its `text_config`."""
    alias: str = ""
    """Another architecture name, which transformers leaves in place when it saves a config."""


def _qwen_windows(raw: HfConfig) -> HfConfig:
    if not raw.get("use_sliding_window"):
        return {"sliding_window": 0}
    layers = range(raw["num_hidden_layers"])
    kinds = [SLIDING if index >= raw["max_window_layers"] else FULL for index in layers]
    return {"layer_types": raw.get("layer_types", kinds)}


def _gemma3(raw: HfConfig) -> HfConfig:
    numbers = range(1, raw["num_hidden_layers"] + 1)
    kinds = [SLIDING if number % raw["sliding_window_pattern"] else FULL for number in numbers]
    ropes = raw.get("rope_parameters", {})
    return {
        "layer_types": raw.get("layer_types", kinds),
        "rope_parameters": ropes.get(FULL),
        "local_rope": {
            "rope_parameters": ropes.get(SLIDING),
            "rope_theta": raw["rope_local_base_freq"],
        },
        "hidden_act": raw["hidden_activation"],
        "head_norms": True,
        "output_norms": True,
        "norm_offset": 1,
        "embedding_scale": raw["hidden_size"] ** 0.5,
        "query_gain": (raw["head_dim"] / raw["query_pre_attn_scalar"]) ** 0.5,
        "overflows_float16": True,
    }


_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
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

FAMILIES = {
    "llama": Family("Llama", "LlamaForCausalLM", normalize=lambda raw: {"sliding_window": 0}),
    "mistral": Family("Mistral", "MistralForCausalLM", _MISTRAL),
    "ministral": Family("Ministral", "MinistralForCausalLM", _MISTRAL, alias="MistralForCausalLM"),
    "qwen2": Family(
        "Qwen 2.5",
        "Qwen2ForCausalLM",
        _QWEN,
        lambda raw: {**_qwen_windows(raw), "qkv_bias": True, "attention_bias": False},
    ),
    "qwen3": Family(
        "Qwen 3",
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        lambda raw: {**_qwen_windows(raw), "head_norms": True},
    ),
    "gemma3_text": Family("Gemma 3", "Gemma3ForCausalLM", _GEMMA3, _gemma3),
    "gemma3": Family(
        "Gemma 3 with images",
        "Gemma3ForConditionalGeneration",
        {"mm_tokens_per_image": 256, "image_token_index": 262_144}
        | {"boi_token_index": 255_999, "eoi_token_index": 256_000},
        text_type="gemma3_text",
    ),
    "idefics3": Family(
        "SmolVLM",
        "Idefics3ForConditionalGeneration",
        {"scale_factor": 2, "image_token_id": 128_257},
        text_type="llama",
    ),
}


def family_of(raw: HfConfig) -> Family:
    kind, named = raw.get("model_type"), raw.get("architectures")
    family = FAMILIES.get(str(kind))
    if family is None or named not in (None, [family.architecture], [family.alias]):
        found = f"{named} with the model_type {kind!r}" if named else f"of the model_type {kind!r}"
        listed = ", ".join(
            f"{each.architecture} ({key}: {each.name})" for key, each in FAMILIES.items()
        )
        raise StartupError(f"The architecture {found} is not supported. Use one of: {listed}.")
    return family
