"""Rotary position embeddings: the scaling rules, as one frequency for each pair of dimensions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phasesplit.core.errors import StartupError

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """Every rule slows the long wavelengths by `factor`. They differ in which ones are long."""

    kind: str
    theta: float
    factor: float = 1.0
    trained_positions: int = 0
    slow_turns: float = 0.0
    """A pair that turns less often than this in the trained context is slowed in full."""
    fast_turns: float = 0.0
    """One that turns more often than this is left alone."""
    amplitude: float = 1.0
    truncate: bool = True

    def slowdown(self, pair: int, head_size: int) -> float:
        """Return what this pair's plain frequency is multiplied by."""
        slowed = 1.0
        if self.kind == "llama3":
            turns = self.trained_positions * self.theta ** (-2 * pair / head_size) / math.tau
            slowed = _ramp(turns, self.fast_turns, self.slow_turns)
        elif self.kind == "yarn":
            first, last = (
                head_size / 2 * math.log(self.trained_positions / (turns * math.tau), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            slowed = _ramp(pair, max(first, 0), min(last, head_size - 1))
        return 1 - slowed + slowed / self.factor


def read_rope(config: Mapping[str, Any], max_positions: int) -> Rope:
    """Read either form: `rope_theta` beside `rope_scaling`, or both inside `rope_parameters`."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    theta = float(given.get("rope_theta", config.get("rope_theta", 10_000)))
    trained = int(given.get("original_max_position_embeddings", max_positions))
    if kind in ("default", "dynamic"):
        # Dynamic scaling begins past max_position_embeddings, where requests are refused.
        return Rope("default", theta)
    if kind == "linear":
        return Rope(kind, theta, float(given["factor"]))
    if kind == "llama3":
        slow, fast = float(given["low_freq_factor"]), float(given["high_freq_factor"])
        return Rope(kind, theta, float(given["factor"]), trained, slow, fast)
    if kind == "yarn":
        factor = float(given.get("factor", max_positions / trained))
        slow, fast = float(given.get("beta_slow", 1)), float(given.get("beta_fast", 32))
        amplitude = float(given.get("attention_factor", _yarn_amplitude(factor, given)))
        return Rope(
            kind, theta, factor, trained, slow, fast, amplitude, given.get("truncate", True)
        )
    raise StartupError(f"The RoPE type {kind!r} is not supported, only {', '.join(ROPE_TYPES)}.")


def _yarn_amplitude(factor: float, given: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float((1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"]))
    return 1 + growth


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(max((value - zero_at) / ((one_at - zero_at) or 1e-3), 0.0), 1.0)
