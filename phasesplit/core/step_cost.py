"""How long a worker's steps take, and how long they may."""

import math
from typing import NamedTuple

_LEARNING_RATE = 0.1
_OUTLIER_RATIO = 2.0
_JITTER_QUANTILE, _JITTER_RATE, _MAX_JITTER = 0.995, 0.04, 2.0
# Streams that alone miss the objective must not shut prompts out for good.
_LEAST_PROMPT_SHARE = 1 / 8


class StepRules(NamedTuple):
    """The router's limits on a worker's steps. The defaults limit nothing."""

    token_gap_s: float = math.inf
    """For a step that a stream waits for."""
    prompt_step_s: float = math.inf
    """For any other step."""
    prompt_tokens: int = 2**31 - 1


class Work(NamedTuple):
    """What a step computes, in the order of the prices in `Pace`."""

    steps: int
    prompt_tokens: int
    prompt_pairs: float
    """Each prompt token with each token that it attends to."""
    streams: int
    stream_tokens: int
    """The streams' lengths, added up."""


class Pace(NamedTuple):
    """A price in seconds for each kind of work."""

    step_s: float = 1e-2
    prompt_token_s: float = 1e-3
    prompt_pair_s: float = 1e-8
    stream_s: float = 1e-3
    stream_token_s: float = 1e-7
    jitter: float = 1.25
    """Nearly all steps take less than this many times their price."""

    def prompt_s(self, start: int, end: int) -> float:
        return (end - start) * (self.prompt_token_s + self.prompt_pair_s * (start + end) / 2)

    def prompt_tokens_within(self, start: int, time_s: float) -> int:
        """The inverse of `prompt_s`."""
        first_s = self.prompt_token_s + self.prompt_pair_s * start
        return int(2 * time_s / (first_s + math.sqrt(first_s**2 + 2 * self.prompt_pair_s * time_s)))

    def decode_s(self, streams: int, stream_tokens: int) -> float:
        return self.step_s + streams * self.stream_s + stream_tokens * self.stream_token_s

    def prompt_room_s(self, limit_s: float, decode_s: float) -> float:
        """The time left for prompts in a step that must end within `limit_s`."""
        return max(limit_s / self.jitter - decode_s, decode_s * _LEAST_PROMPT_SHARE)

    def scaled(self, factor: float) -> "Pace":
        """The same model for steps that take `factor` times as long."""
        *coefficients_s, jitter = self
        return Pace._make([*(each_s * factor for each_s in coefficients_s), jitter])

    def corrected(self, work: Work, took_s: float) -> "Pace":
        """Blame each price for a step's error by its part in the step. None can turn negative."""
        *prices_s, jitter = self
        parts_s = [price_s * amount for price_s, amount in zip(prices_s, work, strict=True)]
        priced_s = sum(parts_s)
        ratio = min(max(took_s / priced_s, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        if work.prompt_tokens and work.streams:  # Only these steps are cut to fit.
            jitter *= 1 + _JITTER_RATE * ((ratio > jitter) - (1 - _JITTER_QUANTILE))
        prices_s = [
            price_s * ratio ** (_LEARNING_RATE * part_s / priced_s)
            for price_s, part_s in zip(prices_s, parts_s, strict=True)
        ]
        return Pace._make([*prices_s, min(max(jitter, 1.0), _MAX_JITTER)])
