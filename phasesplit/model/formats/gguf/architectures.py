"""Maps llama.cpp's architectures to model families: their settings and their tensors' names."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasesplit.model.formats.gguf.header import QUANTIZED_TYPES, Header, damaged
from phasesplit.model.layer_config import FULL, SLIDING
from phasesplit.model.rope import Rope

Config = dict[str, Any]

_ROPE_FACTORS = "rope_freqs.weight"
_MODEL_TENSORS = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_GEMMA_TENSORS = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_TENSOR_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)")
_YARN_SETTINGS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
_FORWARD_PASS_PREFIXES = ("attention.", "attn_", "rope.", "expert_", "final_logit_")
_WITHOUT_EFFECT = (
    *("attention.causal", "attention.layer_norm_epsilon", "attention.sliding_window"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
)
"""Unless they are read. llama.cpp ignores a window in the architectures that do not read it."""
_GEMMA_27B_LAYERS = 62


class _Settings:
    """The metadata under the architecture's name. It remembers which keys were read."""

    def __init__(self, header: Header, name: str) -> None:
        self.header, self._prefix = header, f"{name}."
        own = (key for key in header.metadata if key.startswith(self._prefix))
        self._unread = {key.removeprefix(self._prefix) for key in own}

    def optional(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self.header.metadata.get(self._prefix + key, default)

    def size(self, key: str, default: int | None = None) -> int:
        self._unread.discard(key)
        if (value := self.header.get(self._prefix + key, int, default)) < 1:
            raise damaged(self.header.path, f"{self._prefix}{key} is {value}")
        return value

    def require(self, key: str, implemented: Any) -> None:
        if (value := self.optional(key, implemented)) != implemented:
            raise self.header.unsupported(f"sets {self._prefix + key!r} to {value!r:.60}")

    def refuse_unread(self) -> None:
        for key in sorted(self._unread.difference(_WITHOUT_EFFECT)):
            if key.startswith(_FORWARD_PASS_PREFIXES):
                self.require(key, 0)


def _experts(settings: _Settings) -> Config:
    size = settings.optional("expert_feed_forward_length") or settings.size("feed_forward_length")
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "intermediate_size": size,
    }


def _llama(settings: _Settings, config: Config) -> Config:
    if settings.optional("expert_count"):
        return {"model_type": "mixtral", **_experts(settings)}
    return {"mlp_bias": "blk.0.ffn_up.bias" in settings.header.tensors}


def _ministral3(settings: _Settings, config: Config) -> Config:
    beta = settings.optional("attention.temperature_scale")
    return {"rope_parameters": config["rope_parameters"] | {"llama_4_scaling_beta": beta}}


def _qwen3_moe(settings: _Settings, config: Config) -> Config:
    experts = _experts(settings)
    return experts | {"moe_intermediate_size": experts["intermediate_size"], "norm_topk_prob": True}


def _granite(settings: _Settings, config: Config) -> Config:
    return _experts(settings) | {
        "attention_multiplier": settings.optional("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.optional("embedding_scale"),
        "residual_multiplier": settings.optional("residual_scale"),
        "logits_scaling": settings.optional("logit_scale"),
    }


def _window(settings: _Settings, default_period: int) -> Config:
    """The file has a flag for each layer, or the period of the layers with full attention."""
    pattern = settings.optional("attention.sliding_window_pattern", default_period)
    config = {"sliding_window": settings.optional("attention.sliding_window")}
    if not isinstance(pattern, list):
        period = settings.size("attention.sliding_window_pattern", default_period)
        pattern = [(layer + 1) % period for layer in range(settings.size("block_count"))]
    return config | {"layer_types": [SLIDING if slides else FULL for slides in pattern]}


def _gpt_oss(settings: _Settings, config: Config) -> Config:
    # Older files do not say that YaRN's range is not rounded.
    rope = {"truncate": False} | config["rope_parameters"]
    settings.require("rope.freq_base_swa", rope["rope_theta"])
    return _experts(settings) | _window(settings, 2) | {"rope_parameters": rope}


def _gemma3(settings: _Settings, config: Config) -> Config:
    # The file omits the scale of the queries. llama.cpp also tells the one exception by its depth.
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    local = {"rope_theta": settings.optional("rope.freq_base_swa", 10_000)}
    ropes = {FULL: config["rope_parameters"], SLIDING: local}
    return _window(settings, 6) | {"query_pre_attn_scalar": width, "rope_parameters": ropes}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    differences: Callable[[_Settings, Config], Config] = lambda settings, config: {}
    """Returns the keys of config.json that differ from those common to all."""
    adjacent_rope_pairs: bool = False
    """Each head of Q and K is reordered so that RoPE's pairs are adjacent rows."""
    norm_offset: float = 0.0
    """Already added to the stored weights of every norm."""
    interleaved_experts: bool = False
    """The decoder expects the experts' gate and up rows to alternate."""


_ARCHITECTURES = {
    "llama": Architecture("llama", _llama, adjacent_rope_pairs=True),
    "mistral3": Architecture("ministral3", _ministral3, adjacent_rope_pairs=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1.0),
    "granitemoe": Architecture("granitemoe", _granite, adjacent_rope_pairs=True),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, interleaved_experts=True),
}


def architecture_of(header: Header) -> Architecture:
    if (parts := header.get("split.count", int, 1)) > 1:
        advice = "Join them with `llama-gguf-split --merge`."
        raise header.unsupported(f"is part of a model split into {parts} files", advice)
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.unsupported(f"is of the type {kind!r}", "Give the model's own file.")
    if (name := header.get("general.architecture", str)) not in _ARCHITECTURES:
        advice = f"GGUF files may be {', '.join(_ARCHITECTURES)}."
        raise header.unsupported(f"has the architecture {name!r}", advice)
    return _ARCHITECTURES[name]


def tensor_names(header: Header) -> dict[str, str]:
    """Return the name in the file of each weight, by the name that the decoder reads."""
    is_gemma = architecture_of(header).model_type == "gemma3_text"
    layer_tensors = _LAYER_TENSORS | (_GEMMA_TENSORS if is_gemma else {})
    names = {}
    for stored in sorted(header.tensors.keys() - {_ROPE_FACTORS}):
        match = _TENSOR_NAME.fullmatch(stored)
        if not match or match[2] not in (layer_tensors if match[1] else _MODEL_TENSORS):
            raise header.unsupported(f"has the tensor {stored!r}")
        layer, part, kind = match.groups()
        name = f"layers.{layer}.{layer_tensors[part]}" if layer else _MODEL_TENSORS[part]
        if part.endswith(("_exps", "_sinks")):  # These are parameters, and not modules.
            names[name if kind == "weight" else f"{name}_bias"] = stored
        else:
            names[f"{name}.{kind}"] = stored
    return names


def convert_config(header: Header) -> Config:
    """Return the config.json of the file's model."""
    architecture = architecture_of(header)
    settings = _Settings(header, header.get("general.architecture", str))
    names = tensor_names(header)
    if "embed_tokens.weight" not in names:
        raise damaged(header.path, "it lacks the tensor token_embd.weight")
    layers = len({name.split(".")[1] for name in names if name.startswith("layers.")})
    if (stated := settings.size("block_count")) != layers:
        raise damaged(header.path, f"it has the tensors of {layers} layers, and not of {stated}")
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_size = settings.size("attention.key_length", hidden // heads)
    settings.require("attention.value_length", head_size)
    settings.require("rope.dimension_count", head_size)
    settings.require("attention.causal", True)
    config: Config = {
        "model_type": architecture.model_type,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.optional("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.optional("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings, head_size),
        "tie_word_embeddings": "lm_head.weight" not in names,
        **_storage(header, architecture),
    }
    config |= architecture.differences(settings, config)
    settings.refuse_unread()
    has_qkv_bias = config["attention_bias"] or config["model_type"] == "qwen2"
    if "blk.0.attn_q.bias" in header.tensors and not has_qkv_bias:
        raise header.unsupported("has a bias on attn_q and none on attn_output")
    return config


def _storage(header: Header, architecture: Architecture) -> Config:
    """The dtype to run in, and a summary of the quantized types for estimates of memory."""
    sizes: Counter[str] = Counter()
    for info in header.tensors.values():
        sizes[info.type] += math.prod(info.shape)
    by_size = [name for name, _ in sizes.most_common()]
    if quantized := [name for name in by_size if name in QUANTIZED_TYPES]:
        bits = sum(QUANTIZED_TYPES.get(name, 16) * size for name, size in sizes.items())
        summary = {"types": quantized, "bits_per_weight": bits / sizes.total()}
        return {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf", **summary}}
    # Gemma's activations overflow float16.
    is_half = by_size[0] == "F16" and architecture.model_type != "gemma3_text"
    return {"dtype": "float16" if is_half else "bfloat16"}


def _rope(settings: _Settings, head_size: int) -> Config:
    theta = settings.optional("rope.freq_base", 10_000)
    rope: Config = {"rope_type": "default", "rope_theta": theta}
    factor = settings.optional("rope.scaling.factor") or settings.optional("rope.scale_linear")
    kind = settings.optional("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise settings.header.unsupported(f"has the RoPE scaling {kind!r}")
    if _ROPE_FACTORS in settings.header.tensors:
        return rope | _llama3_scaling(settings.header, theta, head_size)
    if kind == "none" or not factor:
        return rope
    given = {new: settings.optional(f"rope.scaling.{old}") for old, new in _YARN_SETTINGS.items()}
    rope |= {name: value for name, value in given.items() if value is not None}
    return rope | {"rope_type": kind, "factor": factor, "mscale": 1}


def _llama3_scaling(header: Header, theta: float, head_size: int) -> Config:
    """llama.cpp stores Llama 3's scaling as a divisor for each frequency. Recover its settings."""
    info, pairs = header.tensors[_ROPE_FACTORS], head_size // 2
    if (info.type, info.shape) != ("F32", (pairs,)):
        raise damaged(header.path, f"{_ROPE_FACTORS} must be {pairs} of F32")
    divisors = np.fromfile(header.path, np.float32, pairs, offset=info.offset_bytes)
    rope = Rope("llama3", theta, float(divisors.max()), 8192, slow_turns=1.0, fast_turns=4.0)
    expected = [1 / rope.frequency_scale(pair, head_size) for pair in range(pairs)]
    if not np.allclose(divisors, expected, rtol=1e-4):
        raise header.unsupported(f"has a {_ROPE_FACTORS} that is not Llama 3's scaling")
    return {
        "rope_type": rope.kind,
        "factor": rope.factor,
        "original_max_position_embeddings": rope.trained_positions,
        "low_freq_factor": rope.slow_turns,
        "high_freq_factor": rope.fast_turns,
    }
