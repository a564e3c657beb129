"""The model that predicts a step's duration, and the limits that the router puts on it."""

import math
from typing import NamedTuple

_LEARNING_RATE = 0.1
_OUTLIER_RATIO = 2.0
_TAIL_QUANTILE, _TAIL_LEARNING_RATE, _MAX_TAIL_FACTOR = 0.995, 0.04, 2.0
# Prefill always gets this share of the decode time, so that it cannot starve when the decodes
# alone exceed the ITL target.
_MIN_PREFILL_SHARE = 1 / 8


class StepLimits(NamedTuple):
    """The router's limits on a worker's steps. The defaults limit nothing."""

    itl_s: float = math.inf
    """The longest that a step may take while a caller is waiting for its next token."""
    prefill_step_s: float = math.inf
    """The longest that any other step may take."""
    prefill_tokens: int = 2**31 - 1
    """The most prefill tokens in one step."""


class StepWork(NamedTuple):
    """The amount of each kind of work in a step, in the order of `StepCostModel`'s coefficients."""

    steps: int
    prefill_tokens: int
    prefill_pairs: float
    """The (query, key) pairs in the prefill chunks' attention."""
    num_decodes: int
    decode_context_tokens: int
    """The sum of the decoding sequences' lengths."""


class StepCostModel(NamedTuple):
    """Step time as a linear model with five terms, in seconds per unit of work, fitted online."""

    step_s: float = 1e-2
    prefill_token_s: float = 1e-3
    prefill_pair_s: float = 1e-8
    decode_sequence_s: float = 1e-3
    decode_context_token_s: float = 1e-7
    tail_factor: float = 1.25
    """99.5% of mixed steps take less than this multiple of their predicted time."""

    def prefill_s(self, start: int, end: int) -> float:
        """The time that prefilling positions [start, end) adds to a step."""
        return (end - start) * (self.prefill_token_s + self.prefill_pair_s * (start + end) / 2)

    def prefill_tokens_within(self, start: int, time_s: float) -> int:
        """The tokens from `start` on that fit in `time_s`: the inverse of `prefill_s`."""
        first_s = self.prefill_token_s + self.prefill_pair_s * start
        return int(
            2 * time_s / (first_s + math.sqrt(first_s**2 + 2 * self.prefill_pair_s * time_s))
        )

    def decode_s(self, num_decodes: int, decode_context_tokens: int) -> float:
        return (
            self.step_s
            + num_decodes * self.decode_sequence_s
            + decode_context_tokens * self.decode_context_token_s
        )

    def prefill_budget_s(self, limit_s: float, decode_s: float) -> float:
        """The time left for prefill in a step whose decodes take `decode_s`."""
        return max(limit_s / self.tail_factor - decode_s, decode_s * _MIN_PREFILL_SHARE)

    def scaled(self, factor: float) -> "StepCostModel":
        """The same model for steps that take `factor` times as long."""
        *coefficients_s, tail_factor = self
        return StepCostModel._make([*(each_s * factor for each_s in coefficients_s), tail_factor])

    def updated(self, work: StepWork, took_s: float) -> "StepCostModel":
        """Return the model corrected by one measured step.

        Each coefficient is scaled towards the measurement, in proportion to its share of the
        prediction. Scaling keeps every coefficient positive.
        """
        *coefficients_s, tail_factor = self
        parts_s = [each_s * amount for each_s, amount in zip(coefficients_s, work, strict=True)]
        predicted_s = sum(parts_s)
        ratio = min(max(took_s / predicted_s, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        if work.prefill_tokens and work.num_decodes:  # Only mixed steps are sized to the ITL.
            tail_factor *= 1 + _TAIL_LEARNING_RATE * ((ratio > tail_factor) - (1 - _TAIL_QUANTILE))
        coefficients_s = [
            coefficient_s * ratio ** (_LEARNING_RATE * part_s / predicted_s)
            for coefficient_s, part_s in zip(coefficients_s, parts_s, strict=True)
        ]
        return StepCostModel._make([*coefficients_s, min(max(tail_factor, 1.0), _MAX_TAIL_FACTOR)])
