"""The requests of a load test: their lengths, shared prefixes and any real prompts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phasesplit.client.requests import Messages
from phasesplit.core.errors import InvalidRequest

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True, slots=True)
class RequestSpec:
    prompt_tokens: int
    """For a real prompt, an estimate from its length in characters."""
    output_tokens: int
    arrival_s: float | None = None
    prefix_blocks: tuple[int, ...] = ()
    """Ids of the prompt's leading blocks, as in Mooncake's traces. Equal ids mean equal tokens."""
    prompt: str | Messages | None = None
    repeat: int = 0
    """Which pass through a repeated trace this is. Different passes share no prefix."""
    turn: int = 0
    """Which turn of its conversation this is, from 1. It is 0 for an independent request."""


@dataclass(frozen=True)
class Conversations:
    """The shape of a multi-turn workload. The field names are keys of the saved JSON."""

    turns: int
    message_tokens: int
    """The length of the user's message in each turn after the first."""
    think_time_s: float
    """The least time from the end of a reply to the same user's next request."""
    live: int | None
    """How many are in progress at all times. None if they start independently, on a schedule."""


@dataclass(frozen=True)
class Workload:
    name: str
    items: Sequence[RequestSpec]
    block_tokens: float = 0
    """Tokens in each of a request's `prefix_blocks`. Scaling can make it fractional."""
    left_out: int = 0
    """How many requests --skip-longer-than removed."""
    seed: int = 0
    file: Path | None = None
    sampled_from: int = 0
    """The size of the whole trace if this is a sample of it, otherwise 0."""
    conversations: Conversations | None = None
    unusable_rows: int = 0
    """Rows of the trace that were skipped, such as failed requests and empty conversations."""

    @property
    def has_real_prompts(self) -> bool:
        return any(item.prompt is not None for item in self.items)

    def repeated_to(self, requests: int) -> "Workload":
        """Cut or repeat the workload to this many requests. Repeating drops the arrival times."""
        items = self.items
        if requests > len(items):
            items = [replace(item, arrival_s=None) for item in items]
        repeated = (replace(item, repeat=n) for n in itertools.count() for item in items)
        return replace(self, items=list(itertools.islice(repeated, requests)))

    def sampled(self, requests: int) -> "Workload":
        """Keep this many evenly spaced requests.

        If the trace has shared prefixes, keep the first ones instead: skipping requests would lower
        the prefix hit rate.
        """
        if (total := len(self.items)) <= requests:
            return self
        span = requests if any(item.prefix_blocks for item in self.items) else total
        items = [self.items[index * span // requests] for index in range(requests)]
        return replace(self, items=items, sampled_from=total)

    def scaled(self, prompt_scale: float, output_scale: float) -> "Workload":
        if prompt_scale == output_scale == 1:
            return self
        if prompt_scale != 1 and self.has_real_prompts:
            raise InvalidRequest("--prompt-scale cannot change the length of real prompts.")
        items = []
        for item in self.items:
            prompt_tokens = _scaled(item.prompt_tokens, prompt_scale)
            output_tokens = _scaled(item.output_tokens, output_scale)
            items.append(replace(item, prompt_tokens=prompt_tokens, output_tokens=output_tokens))
        name = f"{self.name}, prompts x {prompt_scale:g}, outputs x {output_scale:g}"
        return replace(self, name=name, items=items, block_tokens=self.block_tokens * prompt_scale)

    def without_longer_than(self, tokens: int) -> "Workload":
        kept = [item for item in self.items if item.prompt_tokens + item.output_tokens <= tokens]
        if not kept:
            raise InvalidRequest(f"Every request is longer than {tokens} tokens.")
        return replace(self, items=kept, left_out=len(self.items) - len(kept))

    def block_lengths(self, item: RequestSpec) -> list[int]:
        """Return the tokens in each of a request's prefix blocks. The rest is never shared."""
        ends = [
            min(item.prompt_tokens, round(index * self.block_tokens))
            for index in range(len(item.prefix_blocks) + 1)
        ]
        return [end - start for start, end in itertools.pairwise(ends)]

    def reusable_tokens(self) -> int:
        """Count the prompt tokens that would hit in a prefix cache of unlimited size."""
        longest: dict[tuple[int, int], int] = {}
        reusable = 0
        for item in self.items:
            if self.conversations and item.turn > 1:
                reusable += item.prompt_tokens - self.conversations.message_tokens
                continue
            for block, tokens in zip(item.prefix_blocks, self.block_lengths(item), strict=True):
                seen = longest.get((item.repeat, block), 0)
                reusable += min(seen, tokens)
                longest[item.repeat, block] = max(seen, tokens)
        return reusable


def synthetic(
    requests: int, prompt_tokens: int, output_tokens: int, shared_tokens: int
) -> Workload:
    if shared_tokens > prompt_tokens:
        raise InvalidRequest(
            f"--shared-prefix-tokens is {shared_tokens}, more than the prompt's {prompt_tokens}."
        )
    item = RequestSpec(prompt_tokens, output_tokens, prefix_blocks=(0,) if shared_tokens else ())
    name = f"{prompt_tokens} tokens in, {output_tokens} out"
    return Workload(name, [item] * requests, block_tokens=shared_tokens)


def estimated_tokens(characters: int) -> int:
    return max(1, characters // CHARACTERS_PER_TOKEN)


def _scaled(tokens: int, scale: float) -> int:
    if (result := max(1, round(tokens * scale))) > MAX_TOKENS:
        raise InvalidRequest(f"Scaling makes {result:,} tokens. The limit is {MAX_TOKENS:,}.")
    return result
