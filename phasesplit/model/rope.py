"""Rotary position embeddings (RoPE): the config, and the rules that scale its frequencies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from phasesplit.core.errors import StartupError
from phasesplit.model.hf_config import HfConfig, refuse_if_on

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
# The last two have no effect: transformers does not read them from here.
_KNOWN_PARAMETERS = frozenset(
    """
    rope_type type rope_theta factor original_max_position_embeddings low_freq_factor
    high_freq_factor beta_slow beta_fast attention_factor mscale mscale_all_dim truncate
    llama_4_scaling_beta max_position_embeddings finetuned attn_factor
    """.split()  # noqa: SIM905
)
"""As in transformers, `finetuned` and `attn_factor` have no effect."""


@dataclass(frozen=True)
class Rope:
    """The parameters of RoPE and of its scaling for long contexts.

    Every rule divides the low frequencies by `factor`. Linear scaling divides all of them. Llama 3
    and YaRN leave the high frequencies alone, and blend in between.
    """

    kind: str
    theta: float
    factor: float = 1.0
    trained_positions: int = 0
    slow_turns: float = 0.0
    """A dimension pair with fewer rotations than this over `trained_positions` is fully scaled."""
    fast_turns: float = 0.0
    """A pair with more rotations than this is not scaled."""
    amplitude: float = 1.0
    """YaRN's attention factor, which multiplies the cosines and sines."""
    truncate: bool = True
    query_scale_beta: float = 0.0
    """Queries are scaled by 1 + beta * ln(1 + position // `trained_positions`) (Ministral 3)."""
    rotary_fraction: float = 1.0
    """The share of a head that is rotated.

    Proportional RoPE (Gemma 4) leaves out the whole head's lowest frequencies. The other kinds
    treat the head's leading dimensions as a smaller head (Qwen 3.5).
    """

    @property
    def extended_positions(self) -> int:
        """The context that YaRN gives, or 0. Model cards add it and leave the config's length."""
        return int(self.trained_positions * self.factor) if self.kind == "yarn" else 0

    def rotated_pairs(self, head_size: int) -> int:
        return int(head_size * self.rotary_fraction) // 2

    def frequency_scale(self, pair: int, head_size: int) -> float:
        """Return the factor on this pair's frequency, from 1 / `factor` to 1."""
        interpolation = 1.0
        if self.kind == "llama3":
            turns = self.trained_positions * self.theta ** (-2 * pair / head_size) / math.tau
            interpolation = _ramp(turns, self.fast_turns, self.slow_turns)
        elif self.kind == "yarn":
            first, last = (
                head_size / 2 * math.log(self.trained_positions / (turns * math.tau), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            interpolation = _ramp(pair, max(first, 0), min(last, head_size - 1))
        return 1 - interpolation + interpolation / self.factor


def read_rope(
    raw: HfConfig, params: Mapping[str, Any] | None = None, theta_key: str = "rope_theta"
) -> Rope:
    """Parse either config format: `rope_theta` with `rope_scaling`, or `rope_parameters`.

    A family whose RoPE differs by layer passes that layer's `params`.
    """
    if params is None:
        older, newer = raw.get("rope_scaling"), raw.get("rope_parameters")
        params = older or newer or {}
    params = {name: value for name, value in params.items() if value is not None}
    theta = float(params.get("rope_theta", raw.get(theta_key, 10_000)))
    max_positions = raw.size("max_position_embeddings", 2048)
    trained = int(params.get("original_max_position_embeddings", max_positions))
    rope = _read_scaling(params, theta, trained, max_positions)
    if rope.kind == "proportional":
        fraction = rotary_fraction(params.pop("partial_rotary_factor", 1))
        rope = replace(rope, rotary_fraction=fraction)
    for name in sorted(params.keys() - _KNOWN_PARAMETERS):
        refuse_if_on(name, params[name])
    if beta := float(params.get("llama_4_scaling_beta", 0)):
        return replace(rope, trained_positions=trained, query_scale_beta=beta)
    return rope


def rotary_fraction(value: Any) -> float:
    if not 0 < value <= 1:
        raise StartupError(f"partial_rotary_factor must be above 0 and at most 1, not {value!r}.")
    return float(value)


def _read_scaling(
    params: Mapping[str, Any], theta: float, trained: int, max_positions: int
) -> Rope:
    kind = params.get("rope_type", params.get("type", "default"))
    if kind in ("default", "dynamic"):
        # Dynamic scaling starts only past max_position_embeddings, and no request gets that far.
        return Rope("default", theta)
    if kind == "linear":
        return Rope(kind, theta, float(params["factor"]))
    if kind == "proportional":
        return Rope(kind, theta, float(params.get("factor", 1)))
    if kind == "llama3":
        slow, fast = float(params["low_freq_factor"]), float(params["high_freq_factor"])
        return Rope(kind, theta, float(params["factor"]), trained, slow, fast)
    if kind == "yarn":
        factor = float(params.get("factor", max_positions / trained))
        slow, fast = float(params.get("beta_slow", 1)), float(params.get("beta_fast", 32))
        amplitude = float(params.get("attention_factor", _yarn_amplitude(factor, params)))
        return Rope(
            kind, theta, factor, trained, slow, fast, amplitude, params.get("truncate", True)
        )
    raise StartupError(f"The RoPE type {kind!r} is not supported, only {', '.join(ROPE_TYPES)}.")


def _yarn_amplitude(factor: float, params: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if params.get("mscale") and params.get("mscale_all_dim"):
        return float((1 + growth * params["mscale"]) / (1 + growth * params["mscale_all_dim"]))
    return 1 + growth


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(max((value - zero_at) / ((one_at - zero_at) or 1e-3), 0.0), 1.0)
