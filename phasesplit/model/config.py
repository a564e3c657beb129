"""Parses config.json and generation_config.json into the values that serving needs."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from phasesplit.core.activations import Activation
from phasesplit.core.errors import StartupError
from phasesplit.core.fingerprint import Fingerprint
from phasesplit.model.families import FAMILIES, FULL, SLIDING, Family, HfConfig, family_of
from phasesplit.model.rope import Rope, read_rope
from phasesplit.model.source import read_json
from phasesplit.model.vision_config import VisionConfig, read_vision

MAX_LAYERS = 4096
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
_DEFAULT_TYPES = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "max_new_tokens": int,
}


@dataclass(frozen=True)
class ModelConfig:
    """The architecture, in a form that is the same for every model family."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope: Rope
    local_rope: Rope | None
    """The RoPE of sliding-window layers, if it differs from that of the others (Gemma 3)."""
    windows: tuple[int, ...]
    """Each layer's sliding window in tokens, or 0 for full attention."""
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    activation: Activation
    head_norms: bool
    """QK norm: each query and key head is RMS-normalized before RoPE (Qwen 3, Gemma 3)."""
    output_norms: bool
    """The outputs of attention and the MLP are normalized before the residual add (Gemma 3)."""
    norm_offset: float
    """Added to every norm's weights. Gemma stores `weight - 1`."""
    embedding_scale: float
    query_gain: float
    """An extra factor on attention scores, on top of 1 / sqrt(head size).

    It is folded into the weights of the query norm, so it needs `head_norms`.
    """
    overflows_float16: bool
    """The model's activations exceed the range of float16."""
    vision: VisionConfig | None
    stored_dtype: str
    """The dtype of the checkpoint's weights."""

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if self.local_rope and self.windows[layer] else self.rope

    def fingerprint(self) -> Fingerprint:
        """The fields on which two workers must agree in order to exchange KV."""
        fields = asdict(self)
        del fields["stored_dtype"]
        return {name: str(value) for name, value in fields.items()}

    @property
    def parameters(self) -> int:
        """The parameter count, without norms and biases, which are under 0.1% of it."""
        attention_rows = 2 * (self.heads + self.kv_heads) * self.head_size
        rows = self.layers * (attention_rows + 3 * self.intermediate_size)
        return self.hidden_size * (rows + self.vocab_size * (1 if self.tied_embeddings else 2))


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int]
    options: Mapping[str, Any]
    """The model's defaults for sampling options that a request leaves unset."""


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    top_level = read_json(path)
    family = family_of(top_level)
    try:
        return _parse_config(path, family, _with_defaults(family, top_level))
    except KeyError as error:
        raise StartupError(f"{path}: the settings lack {error}.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"{path} has a setting of the wrong type: {error}.") from None


def _with_defaults(family: Family, raw: HfConfig) -> dict[str, Any]:
    """Apply the family's defaults. An explicit null removes one, as for Mistral's window."""
    return {name: value for name, value in {**family.defaults, **raw}.items() if value is not None}


def _parse_config(path: Path, family: Family, top_level: HfConfig) -> ModelConfig:
    raw = dict(top_level)
    # A multimodal model nests its decoder's settings under `text_config`.
    if family.text_type:
        kind = top_level["text_config"].get("model_type", family.text_type)
        if kind != family.text_type:
            raise StartupError(
                f"{family.name} is supported only with a {family.text_type} decoder, not {kind!r}."
            )
        family = FAMILIES[family.text_type]
        shared = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
        outer = {name: top_level[name] for name in shared if name in top_level}
        raw = _with_defaults(family, top_level["text_config"] | outer)

    def size(name: str, default: int | None = None, maximum: int = 2**31) -> int:
        value = raw.get(name, default)
        if type(value) is not int or not 1 <= value <= maximum:
            raise StartupError(
                f"{path}: {name} must be a positive integer up to {maximum}, not {value!r}."
            )
        return value

    layers, hidden_size = size("num_hidden_layers", maximum=MAX_LAYERS), size("hidden_size")
    raw |= family.normalize(raw)
    _check_supported(raw)
    heads, max_positions = size("num_attention_heads"), size("max_position_embeddings", 2048)
    window = size("sliding_window") if raw.get("sliding_window") else 0
    kinds = raw.get("layer_types", [SLIDING] * layers)
    if len(kinds) != layers or not set(kinds) <= {SLIDING, FULL}:
        raise StartupError(f"{path}: layer_types must be {layers} of {SLIDING} and {FULL}.")
    rope = read_rope(raw, max_positions)
    config = ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", hidden_size // heads),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=rope,
        local_rope=read_rope(raw["local_rope"], max_positions) if "local_rope" in raw else None,
        windows=tuple(window if kind == SLIDING else 0 for kind in kinds),
        max_positions=max(max_positions, rope.extended_positions),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=bool(raw.get("qkv_bias", raw.get("attention_bias"))),
        attention_out_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        activation=Activation(raw.get("hidden_act", "silu")),
        head_norms=bool(raw.get("head_norms")),
        output_norms=bool(raw.get("output_norms")),
        norm_offset=float(raw.get("norm_offset", 0)),
        embedding_scale=float(raw.get("embedding_scale", 1)),
        query_gain=float(raw.get("query_gain", 1)),
        overflows_float16=bool(raw.get("overflows_float16")),
        vision=read_vision(top_level),
        stored_dtype=str(raw.get("dtype", raw.get("torch_dtype", "float32"))),
    )
    if config.heads % config.kv_heads or config.head_size % 2:
        raise StartupError(
            f"{path}: the {config.heads} heads must be a multiple of the {config.kv_heads} "
            f"key-value heads, and their size of {config.head_size} must be even."
        )
    return config


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    eos_token_ids = _tokenizer_eos(folder)
    try:
        for source in (raw, read_json(folder / "config.json")):
            eos = source.get("eos_token_id")
            eos_token_ids.update(map(int, [eos] if isinstance(eos, int | float) else eos or []))
        options = {
            name.replace("_new", ""): kind(raw[name])
            for name, kind in _DEFAULT_TYPES.items()
            if raw.get(name) is not None
        }
    except (TypeError, ValueError, OverflowError) as error:
        raise StartupError(f"{path} has a setting of the wrong type: {error}.") from None
    if raw.get("do_sample") is False:
        options["temperature"] = 0.0
    return GenerationDefaults(frozenset(eos_token_ids), options)


def _tokenizer_eos(folder: Path) -> set[int]:
    """The id of the tokenizer's EOS, if any. A fine-tune often changes it and not the configs."""
    paths = (folder / name for name in ("special_tokens_map.json", "tokenizer_config.json"))
    settings = {
        key: value for path in paths if path.exists() for key, value in read_json(path).items()
    }
    # A tokenizer that is broken is reported when the router loads it.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        eos = settings["eos_token"]
        content = eos["content"] if isinstance(eos, dict) else eos
        if (path := folder / "tokenizer.json").exists():
            # Parse only this list, since the vocabulary can be tens of megabytes.
            listed = path.read_text("utf-8").partition('"added_tokens"')[2].lstrip(": \t\r\n")
            added = {each["id"]: each for each in json.JSONDecoder().raw_decode(listed)[0]}
        else:
            added = settings["added_tokens_decoder"]
        return {int(token_id) for token_id, each in added.items() if each["content"] == content}
    return set()


def _check_supported(raw: HfConfig) -> None:
    if "quantization_config" in raw:
        raise StartupError(
            "Quantized checkpoints are not supported, only bfloat16, float16 and float32. "
            "Use the unquantized model. On a CPU, --quantization int8 quantizes it at load time."
        )
    if raw.get("hidden_act", "silu") not in list(Activation):
        raise StartupError(
            f"The activation {raw['hidden_act']!r} is not supported, only {', '.join(Activation)}."
        )
    for name in _UNSUPPORTED:
        if raw.get(name):
            raise StartupError(f"A model with {name} set to {raw[name]!r} is not supported.")
