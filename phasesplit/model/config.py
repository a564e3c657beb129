"""Reads config.json and generation_config.json into the few facts that serving needs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from phasesplit.core.errors import StartupError
from phasesplit.core.fingerprint import Fingerprint
from phasesplit.model.rope import Rope, read_rope
from phasesplit.model.source import read_json

ARCHITECTURE = "LlamaForCausalLM"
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
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope: Rope
    max_positions: int
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    stored_dtype: str

    def fingerprint(self) -> Fingerprint:
        fields = asdict(self)
        del fields["stored_dtype"]
        return {name: str(value) for name, value in fields.items()}

    @property
    def parameters(self) -> int:
        """The size of the matrices, which is the model's size to within a thousandth."""
        attention_rows = 2 * (self.heads + self.kv_heads) * self.head_size
        rows = self.layers * (attention_rows + 3 * self.intermediate_size)
        return self.hidden_size * (rows + self.vocab_size * (1 if self.tied_embeddings else 2))


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int]
    options: Mapping[str, Any]
    """The model's own choice for options that a request leaves out."""


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = {name: value for name, value in read_json(path).items() if value is not None}
    _check_supported(raw)

    def size(name: str, default: int | None = None) -> int:
        value = raw.get(name, default)
        if type(value) is not int or value < 1:
            raise StartupError(f"{path}: {name} must be a positive integer, not {value!r}.")
        return value

    heads = size("num_attention_heads")
    max_positions = size("max_position_embeddings", 2048)
    try:
        config = ModelConfig(
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            intermediate_size=size("intermediate_size"),
            layers=size("num_hidden_layers"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=size("head_dim", size("hidden_size") // heads),
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            rope=read_rope(raw, max_positions),
            max_positions=max_positions,
            tied_embeddings=bool(raw.get("tie_word_embeddings")),
            attention_bias=bool(raw.get("attention_bias")),
            mlp_bias=bool(raw.get("mlp_bias")),
            stored_dtype=str(raw.get("dtype", raw.get("torch_dtype", "float32"))),
        )
    except KeyError as error:
        raise StartupError(f"{path}: the RoPE settings lack {error}.") from None
    except (TypeError, ValueError) as error:
        raise StartupError(f"{path} has a setting of the wrong type: {error}.") from None
    if config.heads % config.kv_heads or config.head_size % 2:
        raise StartupError(
            f"{path}: the {config.heads} heads must be a multiple of the {config.kv_heads} "
            f"key-value heads, and their size of {config.head_size} must be even."
        )
    return config


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    eos_token_ids: set[int] = set()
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


def _check_supported(raw: Mapping[str, Any]) -> None:
    architectures = raw.get("architectures", [ARCHITECTURE])
    if raw.get("model_type") != "llama" or architectures != [ARCHITECTURE]:
        found = raw.get("architectures") or raw.get("model_type")
        raise StartupError(
            f"The architecture {found} is not supported. "
            f"Choose a {ARCHITECTURE} model, such as Llama 2, Llama 3 or SmolLM2."
        )
    if "quantization_config" in raw:
        raise StartupError("Quantized checkpoints are not supported. Use the model's original.")
    if raw.get("hidden_act", "silu") != "silu":
        raise StartupError(f"The activation {raw['hidden_act']!r} is not supported, only 'silu'.")
