"""Parses config.json's `quantization_config`, and refuses the variants that cannot be loaded.

The lists of quantized and ignored modules are not read. They use one release of transformers' names
for the modules, and the stored tensors already show which matrices are quantized, and how.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from phasesplit.core.errors import StartupError
from phasesplit.model.hf_config import HfConfig
from phasesplit.model.layer_config import ExpertsConfig

Choice = TypeVar("Choice")
WHOLE = 0
"""As a side of `Scheme.block`: the whole of that side of the matrix."""
CONFIG_KEYS = ("quantization_config", "compression_config")
"""Early releases of compressed-tensors wrote the second."""
_PER_TENSOR, _PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


@dataclass(frozen=True, order=True)
class Scheme:
    """One way in which a checkpoint's matrices are quantized."""

    code_type: str
    """A value of `CodeType`."""
    block: tuple[int, int]
    """The rows and columns that share a scale. Groups of 128 are (1, 128)."""
    symmetric: bool = True
    act_order: bool = False
    """A group's columns are not consecutive, and a stored index gives each column's group."""

    @property
    def bits(self) -> int:
        return int(self.code_type[-1])

    @property
    def bits_per_weight(self) -> float:
        """With a 16-bit scale for each group of a row, and as much for an offset."""
        columns = self.block[1]
        return self.bits + (16 * (2 - self.symmetric) / columns if columns else 0)


@dataclass(frozen=True)
class CheckpointQuantization:
    name: str
    """For people to read, such as "awq int4"."""
    bits_per_weight: float
    """The approximate size of the quantized matrices. Of several schemes, the largest counts."""
    method: str = ""
    """The `quant_method`, or gptq_v2 for GPTQ whose zero points are stored as they are."""
    schemes: tuple[Scheme, ...] = ()

    @property
    def experts_only(self) -> bool:
        return self.method == "mxfp4"


class _Settings:
    """A part of the quantization config, with checks whose messages name the method and the key."""

    def __init__(self, method: str, values: Mapping[str, Any]) -> None:
        self.method = method
        self.values = {key: value for key, value in values.items() if value is not None}

    def one_of(self, key: str, allowed: Sequence[Choice], default: Any = None) -> Choice:
        value = self.values.get(key, default)
        if (found := value.lower() if isinstance(value, str) else value) not in allowed:
            raise self._refusal(key, value, " or ".join(map(str, allowed)))
        return allowed[allowed.index(found)]

    def refuse(self, key: str, feature: str) -> None:
        if self.values.get(key):
            raise StartupError(
                f"{self.method} checkpoints with {feature} ({key}) are not supported."
            )

    def group(self, default: int | None = None) -> tuple[int, int]:
        size: Any = self.values.get("group_size", default)
        if size != -1 and not _is_size(size):
            raise self._refusal("group_size", size, "a positive integer or -1")
        return _PER_CHANNEL if size == -1 else (1, size)

    def block(self, key: str) -> tuple[int, int]:
        given = self.values.get(key)
        sides: Any = [*map(int, given.split("x"))] if isinstance(given, str) else given
        if not isinstance(sides, list) or len(sides) != 2 or not all(map(_is_size, sides)):
            raise self._refusal(key, given, "two positive integers")
        return sides[0], sides[1]

    def _refusal(self, key: str, value: Any, allowed: str) -> StartupError:
        return StartupError(
            f"{self.method} checkpoints with {key} set to {value!r} are not supported. "
            f"It must be {allowed}."
        )


def read_quantization(
    raw: HfConfig, experts: Sequence[ExpertsConfig]
) -> CheckpointQuantization | None:
    """`experts` has the settings of the model's expert blocks. None means unquantized weights."""
    if not (given := next((raw[key] for key in CONFIG_KEYS if raw.get(key)), None)):
        return None
    is_bitsandbytes = given.get("load_in_4bit") or given.get("load_in_8bit")  # Once unnamed.
    method = given.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if method == "gguf":  # Written by `formats.gguf`. The file gives each tensor's own type.
        name = f"gguf {'+'.join(given['types'])}"
        return CheckpointQuantization(name, float(given["bits_per_weight"]), method)
    if (read := _METHODS.get(str(method).lower())) is None:
        raise StartupError(
            f"Quantized checkpoints with the quant_method {method!r} are not supported. Use one "
            f"of: {', '.join(_METHODS)}. Or use the unquantized model, with --quantization."
        )
    settings = _Settings(method := method.lower(), given)
    if not (schemes := tuple(sorted(set(read(settings))))):
        return None  # Only activations or the KV cache were calibrated.
    if experts and any(scheme.act_order for scheme in schemes):
        raise StartupError(
            f"{method} checkpoints in activation order (desc_act, or actorder set to 'group') are "
            "not supported for a model with experts. Use one that was quantized without it."
        )
    if method != "mxfp4" and any(each.interleaved for each in experts):
        raise StartupError(f"gpt-oss is supported in mxfp4 or unquantized, not in {method}.")
    types = "+".join(sorted({scheme.code_type for scheme in schemes}))
    name = method if types in method else f"{method} {types}"
    if method == "gptq":
        method = _gptq_format(settings)
    return CheckpointQuantization(name, max(s.bits_per_weight for s in schemes), method, schemes)


def _fp8(settings: _Settings) -> list[Scheme]:
    settings.one_of("fmt", ["e4m3"], "e4m3")
    settings.one_of("expert_dtype", ["fp8"], "fp8")
    settings.one_of("scale_fmt", ["float", "ue8m0"], "float")
    if "weight_block_size" in settings.values:
        return [Scheme("fp8", settings.block("weight_block_size"))]
    return [Scheme("fp8", _PER_TENSOR), Scheme("fp8", _PER_CHANNEL)]


def _awq(settings: _Settings) -> list[Scheme]:
    for key in ("version", "format", "checkpoint_format"):
        settings.one_of(key, ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "llm-awq's packing")
    return _with_overrides(settings, [4])


def _gptq(settings: _Settings) -> list[Scheme]:
    _gptq_format(settings)
    settings.refuse("is_marlin_format", "Marlin's packing")
    return _with_overrides(settings, [4, 8])


def _gptq_format(settings: _Settings) -> str:
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    return settings.one_of(key, ["gptq", "gptq_v2"], "gptq")


def _with_overrides(settings: _Settings, widths: list[int]) -> list[Scheme]:
    """An AWQ or GPTQ config's scheme, and those that GPTQModel's `dynamic` gives some modules."""
    settings.one_of("pack_dtype", ["int32"], "int32")
    settings.refuse("rotation", "rotations")
    settings.refuse("adapter", "an adapter")
    schemes, is_gptq = [], settings.method == "gptq"
    for changes in [None, *settings.values.get("dynamic", {}).values()]:
        own = _Settings(settings.method, settings.values | (changes or {}))
        bits, block = own.one_of("bits", widths), own.group(default=128)
        # With static groups, columns are quantized in activation order but keep their own groups.
        reorders = own.values.get("desc_act") and not own.values.get("static_groups")
        act_order = is_gptq and bool(reorders) and block != _PER_CHANNEL
        symmetric = is_gptq and bool(own.values.get("sym", True))
        schemes.append(Scheme(f"int{bits}", block, symmetric, act_order))
    return schemes


def _compressed_tensors(settings: _Settings) -> list[Scheme]:
    settings.refuse("transform_config", "transforms or rotations")
    # Sparse weights in the dense format are ordinary weights, many of which are zero.
    if (sparsity := settings.values.get("sparsity_config", {}).get("format", "dense")) != "dense":
        settings.refuse("sparsity_config", f"{sparsity} sparsity")
    schemes = []
    for group in settings.values.get("config_groups", {}).values():
        if group.get("weights"):
            stored_as = {"format": group.get("format") or settings.values.get("format")}
            schemes.append(_config_group(_Settings(settings.method, group["weights"] | stored_as)))
    return schemes


def _config_group(weights: _Settings) -> Scheme:
    weights.one_of("format", [*_COMPRESSED_FORMATS, "mixed-precision"])
    is_integer = weights.one_of("type", ["int", "float"], "int") == "int"
    bits = weights.one_of("num_bits", [4, 8], 8)
    symmetric = weights.one_of("symmetric", [True, False] if is_integer else [True], True)
    implied = {None: "tensor", -1: "channel"}.get(weights.values.get("group_size"), "group")
    strategies = ["tensor", "channel", "group", "tensor_group", "block"]
    match weights.one_of("strategy", strategies, implied):
        case "tensor":
            block = _PER_TENSOR
        case "channel":
            block = _PER_CHANNEL
        case "block":
            block = weights.block("block_structure")
        case _:
            block = weights.group()
    act_order = weights.values.get("actorder") in (True, "group", "dynamic") and block[1] != WHOLE
    return Scheme(f"{'int' if is_integer else 'fp'}{bits}", block, symmetric, act_order)


def _is_size(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 2**31


_METHODS: dict[str, Callable[[_Settings], list[Scheme]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings: [Scheme("fp8", _PER_CHANNEL)],
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda settings: [Scheme("fp4", (1, 32))],
}
