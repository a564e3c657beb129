"""Sampling parameters, and the result of sampling one token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    """A request's validated sampling options. The defaults leave the distribution unchanged."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str = ""
    """The grammar for structured output, in llguidance's format."""

    def finish_reason(self, token_id: int, position: int) -> FinishReason | None:
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if position + 1 >= self.max_tokens else None

    @property
    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability before penalties, bias and temperature."""

    token_id: int
    logprob: float
    top: Mapping[int, float]
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True)
class SampledToken:
    token_id: int
    logprob: TokenLogprob | None = None
    prompt_scores: bytes = b""
    """Prompt logprobs, which come with the reply's first token.

    There is one float32 row for each prompt token but the first: its own logprob, the logprobs of
    the likeliest tokens, and then their ids.
    """
    cached_tokens: int = 0
    """The prompt tokens found in the prefix cache. It comes with the reply's first token."""
