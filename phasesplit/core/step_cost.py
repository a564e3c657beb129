"""The model that predicts a step's duration, and the limits that the router puts on it."""

import math
import operator
from typing import NamedTuple

_LEARNING_RATE = 0.1
_FLOOR_LEARNING_RATE = 0.3  # Few steps measure the floor, so each counts for more.
_OUTLIER_RATIO = 2.0
_TAIL_QUANTILE, _TAIL_LEARNING_RATE, _MAX_TAIL_FACTOR = 0.995, 0.04, 2.0
# Prefill always gets this share of the decode time, so that it cannot starve when the decodes
# alone exceed the ITL target.
_MIN_PREFILL_SHARE = 1 / 8
# Chunks are sized a little above the launch floor, so that an estimate of their cost that is too
# high shows as an error, and is corrected.
_MIN_STEP_FLOOR_RATIO = 1.1
# Within this factor of the launch floor, a step's time does not tell which of the two limited it.
_NEAR_FLOOR_RATIO = 1.25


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
    """A draft token counts as one more, and its attention counts as prefill pairs."""
    decode_context_tokens: int
    """The sum of the decoding sequences' lengths."""


class StepCostModel(NamedTuple):
    """Step time as a linear model with five terms, in seconds per unit of work, fitted online.

    A step with a prefill chunk takes max(`launch_floor_s`, the linear model).
    """

    step_s: float = 1e-2
    prefill_token_s: float = 1e-3
    prefill_pair_s: float = 1e-8
    decode_sequence_s: float = 1e-3
    decode_context_token_s: float = 1e-7
    tail_factor: float = 1.25
    """99.5% of mixed steps take less than this multiple of their predicted time."""
    launch_floor_s: float = 0.0
    """The time of a very short prefill step, on a device that computes while the host launches.

    A shorter chunk takes no less, since the device then waits for the host. 0 on a CPU.
    """

    def predicted_s(self, work: StepWork) -> float:
        return max(self._floor_s(work), self._linear_s(work))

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

    def draft_token_s(self, context_tokens: int) -> float:
        """The time that one draft token adds to a step. Its sequence's KV is read anyway."""
        return self.decode_sequence_s + self.prefill_pair_s * context_tokens

    def prefill_budget_s(self, limit_s: float, decode_s: float) -> float:
        """The time left for prefill in a step whose decodes take `decode_s`.

        A limit below the launch floor cannot be met, so the floor replaces it.
        """
        step_s = max(limit_s / self.tail_factor, self.launch_floor_s * _MIN_STEP_FLOOR_RATIO)
        return max(step_s - decode_s, decode_s * _MIN_PREFILL_SHARE)

    def scaled(self, factor: float) -> "StepCostModel":
        """The same model for steps that take `factor` times as long."""
        scaled = StepCostModel._make(each * factor for each in self)
        return scaled._replace(tail_factor=self.tail_factor)

    def updated(self, work: StepWork, took_s: float) -> "StepCostModel":
        """Return the model corrected by one measured step.

        Each coefficient is scaled towards the measurement, in proportion to its share of the
        prediction. Scaling keeps every coefficient positive.

        A step well below the launch floor corrects only the floor. One near the floor scales both
        alike, which keeps the chunk size. If it blamed the coefficients alone, the next chunk
        would be shorter but no quicker, and so on down to one token.
        """
        *coefficients_s, tail_factor, launch_floor_s = self
        linear_s, floor_s = self._linear_s(work), self._floor_s(work)
        ratio = _clamped(took_s / max(floor_s, linear_s))
        if work.prefill_tokens and work.num_decodes:  # Only mixed steps are sized to the ITL.
            tail_factor *= 1 + _TAIL_LEARNING_RATE * ((ratio > tail_factor) - (1 - _TAIL_QUANTILE))
        if linear_s * _NEAR_FLOOR_RATIO < floor_s:
            launch_floor_s *= ratio**_FLOOR_LEARNING_RATE
        else:
            coefficients_s = [
                each_s * ratio ** (_LEARNING_RATE * (each_s * amount) / linear_s)
                for each_s, amount in zip(coefficients_s, work, strict=True)
            ]
            if linear_s < floor_s * _NEAR_FLOOR_RATIO:
                launch_floor_s *= sum(map(operator.mul, coefficients_s, work)) / linear_s
        tail_factor = min(max(tail_factor, 1.0), _MAX_TAIL_FACTOR)
        return StepCostModel._make([*coefficients_s, tail_factor, launch_floor_s])

    def updated_by_launch(self, work: StepWork, took_s: float) -> "StepCostModel":
        """Like `updated`, for a prefill step in which the device was seen to wait for the host.

        Its time measures the floor, and is only an upper bound on the linear model.
        """
        model = self.updated(work, took_s) if self._linear_s(work) > took_s else self
        correction = _clamped(took_s / self.launch_floor_s) ** _FLOOR_LEARNING_RATE
        return model._replace(launch_floor_s=self.launch_floor_s * correction)

    def _linear_s(self, work: StepWork) -> float:
        return float(sum(map(operator.mul, self, work)))

    def _floor_s(self, work: StepWork) -> float:
        return self.launch_floor_s if work.prefill_tokens else 0.0


def _clamped(ratio: float) -> float:
    return min(max(ratio, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
