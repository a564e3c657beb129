"""Parses config.json and generation_config.json into the values that serving needs."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from phasesplit.core.errors import StartupError
from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.core.kv.kv_layout import LayerSpec
from phasesplit.model.families import FAMILIES, Family, family_of
from phasesplit.model.hf_config import HfConfig
from phasesplit.model.layer_config import (
    AttentionConfig,
    ExpertsConfig,
    LayerConfig,
    PerLayerInputConfig,
)
from phasesplit.model.quantization_config import (
    CONFIG_KEYS,
    CheckpointQuantization,
    read_quantization,
)
from phasesplit.model.source import read_json
from phasesplit.model.vision_config import VisionConfig, read_vision

MAX_LAYERS = 4096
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
    layer_configs: tuple[LayerConfig, ...]
    norm_eps: float
    max_positions: int
    tied_embeddings: bool
    vision: VisionConfig | None
    stored_dtype: str
    """The dtype of the checkpoint's unquantized weights."""
    checkpoint_quantization: CheckpointQuantization | None = None
    output_norms: bool = False
    """The outputs of attention and the MLP are normalized before the residual add (Gemma 3)."""
    norm_offset: float = 0.0
    """Added to every norm's weights. Gemma stores `weight - 1`."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float = 0.0
    """If not 0, the logits become cap * tanh(logits / cap)."""
    layer_scalars: bool = False
    """Each layer's output, with the residual, is multiplied by a stored number (Gemma 4)."""
    per_layer_input: PerLayerInputConfig | None = None
    overflows_float16: bool = False
    """The model's activations exceed the range of float16."""

    @property
    def layers(self) -> int:
        return len(self.layer_configs)

    @property
    def attention_configs(self) -> list[AttentionConfig]:
        """The settings of the layers that attend to KV. Recurrent layers are left out."""
        blocks = (layer.attention for layer in self.layer_configs)
        return [block for block in blocks if isinstance(block, AttentionConfig)]

    @property
    def windows(self) -> tuple[int, ...]:
        """Each attention layer's sliding window in tokens, or 0 for full attention."""
        return tuple(each.window for each in self.attention_configs)

    @property
    def heads(self) -> int:
        """The most query heads in any attention layer. `kv_heads` and `head_size` are alike."""
        return max(each.heads for each in self.attention_configs)

    @property
    def kv_heads(self) -> int:
        return max(each.kv_heads for each in self.attention_configs)

    @property
    def head_size(self) -> int:
        return max(each.head_size for each in self.attention_configs)

    @property
    def parameters(self) -> int:
        """The parameter count, without norms and biases, which are under 0.1% of it."""
        return self._count_parameters(active=False)

    @property
    def active_parameters(self) -> int:
        """`parameters` without the experts that a token skips. Step time follows this count."""
        return self._count_parameters(active=True)

    @property
    def quantized_parameters(self) -> int:
        """About how many of `parameters` the checkpoint stores quantized. Embeddings rarely are."""
        if not self.checkpoint_quantization:
            return 0
        if self.checkpoint_quantization.method == "gguf":  # Its bits are the mean of every tensor.
            return self.parameters
        if self.checkpoint_quantization.experts_only:
            experts = _expert_blocks(self.layer_configs)
            return sum(block.parameters(self.hidden_size, False) for block in experts)
        per_layer = self.per_layer_input
        tables = self.layers * per_layer.vocab_size * per_layer.size if per_layer else 0
        return self.parameters - self._embedding_parameters() - tables

    def layer_specs(self, max_tokens: int) -> list[LayerSpec]:
        """What each layer caches, for sequences of up to this many tokens."""
        return [layer.attention.cached(max_tokens) for layer in self.layer_configs]

    def fingerprint(self) -> Fingerprint:
        """The fields on which two workers must agree in order to exchange KV."""
        fields: dict[str, Any] = asdict(self) | {"layers": self.layers}
        del fields["stored_dtype"]
        # One entry for each setting of a block, so that a mismatch names it. The entry lists the
        # layers at which the value changes.
        changes: dict[str, list[tuple[int, Any]]] = {}
        for index, layer in enumerate(fields.pop("layer_configs")):
            for block, settings in layer.items():
                kind = type(getattr(self.layer_configs[index], block)).__name__
                for name, value in {"kind": kind, **(settings or {})}.items():
                    values = changes.setdefault(f"{block}.{name}", [])
                    if not values or values[-1][1] != value:
                        values.append((index, value))
        for name, values in changes.items():
            fields[name] = values[0][1] if len(values) == 1 else dict(values)
        return {name: str(value) for name, value in fields.items()}

    def _count_parameters(self, active: bool) -> int:
        blocks = [
            block
            for each in self.layer_configs
            for block in (each.attention, each.mlp, each.parallel_experts, self.per_layer_input)
            if block
        ]
        in_layers = sum(block.parameters(self.hidden_size, active) for block in blocks)
        return self._embedding_parameters() + in_layers

    def _embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)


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
        return _parse_config(family, HfConfig(path, top_level, family.defaults))
    except KeyError as error:
        raise StartupError(f"{path}: the settings lack {error}.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"{path} has a setting of the wrong type: {error}.") from None


def _parse_config(family: Family, top_level: HfConfig) -> ModelConfig:
    family, raw = _text_model(family, top_level) if family.text_types else (family, top_level)
    layers = tuple(
        LayerConfig(
            family.attention(raw, index),
            family.mlp(raw, index),
            family.parallel_experts(raw, index),
        )
        for index in range(raw.size("num_hidden_layers", maximum=MAX_LAYERS))
    )
    attention = _check_attention(raw, layers)
    extended_positions = max(each.rope.extended_positions for each in attention)
    fields: dict[str, Any] = {
        "vocab_size": raw.size("vocab_size"),
        "hidden_size": raw.size("hidden_size"),
        "layer_configs": layers,
        "norm_eps": float(raw.get("rms_norm_eps", 1e-6)),
        "max_positions": max(raw.size("max_position_embeddings", 2048), extended_positions),
        "tied_embeddings": bool(raw.get("tie_word_embeddings")),
        "vision": read_vision(top_level),
        "stored_dtype": str(raw.get("dtype", raw.get("torch_dtype", "float32"))),
        "checkpoint_quantization": read_quantization(raw, _expert_blocks(layers)),
        **family.model(raw),
    }
    raw.refuse_unread(family.without_effect)
    return ModelConfig(**fields)


def _expert_blocks(layers: tuple[LayerConfig, ...]) -> list[ExpertsConfig]:
    blocks = (block for layer in layers for block in (layer.mlp, layer.parallel_experts))
    return [block for block in blocks if isinstance(block, ExpertsConfig)]


def _check_attention(raw: HfConfig, layers: tuple[LayerConfig, ...]) -> list[AttentionConfig]:
    """Return the attention layers' settings, if the cache can serve them."""
    by_layer = {
        index: layer.attention
        for index, layer in enumerate(layers)
        if isinstance(layer.attention, AttentionConfig)
    }
    if not by_layer:
        raise StartupError(f"{raw.path}: all {len(layers)} layers are recurrent. One must attend.")
    for index, own in by_layer.items():
        source = own if own.kv_source is None else by_layer[own.kv_source]
        if (own.kv_heads, own.head_size) != (source.kv_heads, source.head_size):
            raise StartupError(
                f"{raw.path}: layer {index} uses the KV of layer {own.kv_source}, "
                "whose heads have another shape."
            )
    return list(by_layer.values())


def _text_model(family: Family, top_level: HfConfig) -> tuple[Family, HfConfig]:
    """Return the family and settings of a multimodal model's decoder, from its `text_config`."""
    nested, kinds = top_level["text_config"], family.text_types
    if (kind := nested.get("model_type", kinds[0])) not in kinds:
        raise StartupError(
            f"{family.name} is supported only with a {' or '.join(kinds)} decoder, not {kind!r}."
        )
    shared = ("tie_word_embeddings", "dtype", "torch_dtype", *CONFIG_KEYS)
    outer = {name: top_level[name] for name in shared if name in top_level}
    return FAMILIES[kind], HfConfig(top_level.path, nested | outer, FAMILIES[kind].defaults)


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    eos_token_ids = _tokenizer_eos(folder)
    try:
        config = read_json(folder / "config.json")
        if config.get("eos_token_id") is None:
            config = config.get("text_config") or config
        for source in (raw, config):
            eos = source.get("eos_token_id")
            eos_token_ids.update(map(int, [eos] if isinstance(eos, int | float) else eos or []))
        options = {
            name.replace("_new", ""): kind(raw[name])
            for name, kind in _DEFAULT_TYPES.items()
            if raw.get(name) is not None
        }
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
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
