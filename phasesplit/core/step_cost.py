"""How long a worker's steps take, and how long they may."""

import math
from typing import NamedTuple

_LEARNING_RATE = 0.1
_OUTLIER_RATIO = 2.0
_TAIL_QUANTILE, _TAIL_LEARNING_RATE, _MAX_TAIL_FACTOR = 0.995, 0.04, 2.0
# Streams that alone miss the objective must not shut prompts out for good.
_MIN_PREFILL_SHARE = 1 / 8


class StepLimits(NamedTuple):
    """The router's limits on a worker's steps. The defaults limit nothing."""

    itl_s: float = math.inf
    """For a step that a stream waits for."""
    prefill_step_s: float = math.inf
    """For any other step."""
    prefill_tokens: int = 2**31 - 1


class StepWork(NamedTuple):
    """What a step computes, in the order of the prices in `StepCostModel`."""

    steps: int
    prefill_tokens: int
    prefill_pairs: float
    """Each prompt token with each token that it attends to."""
    num_decodes: int
    decode_context_tokens: int
    """The streams' lengths, added up."""


class StepCostModel(NamedTuple):
    """A price in seconds for each kind of work."""

    step_s: float = 1e-2
    prefill_token_s: float = 1e-3
    prefill_pair_s: float = 1e-8
    decode_sequence_s: float = 1e-3
    decode_context_token_s: float = 1e-7
    tail_factor: float = 1.25
    """Nearly all steps take less than this many times their price."""

    def prefill_s(self, start: int, end: int) -> float:
        return (end - start) * (self.prefill_token_s + self.prefill_pair_s * (start + end) / 2)

    def prefill_tokens_within(self, start: int, time_s: float) -> int:
        """The inverse of `prefill_s`."""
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
        """The time left for prompts in a step that must end within `limit_s`."""
        return max(limit_s / self.tail_factor - decode_s, decode_s * _MIN_PREFILL_SHARE)

    def scaled(self, factor: float) -> "StepCostModel":
        """The same model for steps that take `factor` times as long."""
        *coefficients_s, tail_factor = self
        return StepCostModel._make([*(each_s * factor for each_s in coefficients_s), tail_factor])

    def updated(self, work: StepWork, took_s: float) -> "StepCostModel":
        """Blame each price for a step's error by its part in the step. None can turn negative."""
        *coefficients_s, tail_factor = self
        parts_s = [
            coefficient_s * amount
            for coefficient_s, amount in zip(coefficients_s, work, strict=True)
        ]
        predicted_s = sum(parts_s)
        ratio = min(max(took_s / predicted_s, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        if work.prefill_tokens and work.num_decodes:  # Only these steps are cut to fit.
            tail_factor *= 1 + _TAIL_LEARNING_RATE * ((ratio > tail_factor) - (1 - _TAIL_QUANTILE))
        coefficients_s = [
            coefficient_s * ratio ** (_LEARNING_RATE * part_s / predicted_s)
            for coefficient_s, part_s in zip(coefficients_s, parts_s, strict=True)
        ]
        return StepCostModel._make([*coefficients_s, min(max(tail_factor, 1.0), _MAX_TAIL_FACTOR)])
