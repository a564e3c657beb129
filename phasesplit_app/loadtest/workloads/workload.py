"""The requests of a load test, apart from when they are sent."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phasesplit.client.requests import Messages
from phasesplit.core.errors import InvalidRequest

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000


@dataclass(frozen=True, slots=True)
class RequestSpec:
    prompt_tokens: int
    """An estimate if the prompt is a real one."""
    output_tokens: int
    arrival_s: float | None = None
    prefix_blocks: tuple[int, ...] = ()
    """Items whose blocks begin alike have prompts that begin alike."""
    prompt: str | Messages | None = None
    repeat: int = 0
    """Items of different laps through a short trace share no prefix."""


@dataclass(frozen=True)
class Workload:
    name: str
    items: Sequence[RequestSpec]
    block_tokens: float = 0
    left_out: int = 0
    """Requests that were too long, and that the user chose not to send."""
    seed: int = 0
    file: Path | None = None
    sampled_from: int = 0

    @property
    def has_real_prompts(self) -> bool:
        return any(item.prompt is not None for item in self.items)

    def repeated_to(self, requests: int) -> "Workload":
        items = self.items
        if requests > len(items):
            items = [replace(item, arrival_s=None) for item in items]
        repeated = (replace(item, repeat=n) for n in itertools.count() for item in items)
        return replace(self, items=list(itertools.islice(repeated, requests)))

    def sampled(self, requests: int) -> "Workload":
        """Evenly spaced ones or, since gaps would break up shared prefixes, the first."""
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
        items = [
            replace(
                item,
                prompt_tokens=_scaled(item.prompt_tokens, prompt_scale),
                output_tokens=_scaled(item.output_tokens, output_scale),
            )
            for item in self.items
        ]
        name = f"{self.name}, prompts x {prompt_scale:g}, outputs x {output_scale:g}"
        return replace(self, name=name, items=items, block_tokens=self.block_tokens * prompt_scale)

    def without_longer_than(self, tokens: int) -> "Workload":
        kept = [item for item in self.items if item.prompt_tokens + item.output_tokens <= tokens]
        if not kept:
            raise InvalidRequest(f"Every request is longer than {tokens} tokens.")
        return replace(self, items=kept, left_out=len(self.items) - len(kept))

    def block_lengths(self, item: RequestSpec) -> list[int]:
        """The tokens in each of an item's prefix blocks. The rest of its prompt is its own."""
        ends = [
            min(item.prompt_tokens, round(index * self.block_tokens))
            for index in range(len(item.prefix_blocks) + 1)
        ]
        return [end - start for start, end in itertools.pairwise(ends)]

    def reusable_tokens(self) -> int:
        """The prompt tokens that an earlier request also has: the hits of an endless cache."""
        longest: dict[tuple[int, int], int] = {}
        reusable = 0
        for item in self.items:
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


def _scaled(tokens: int, scale: float) -> int:
    if (result := max(1, round(tokens * scale))) > MAX_TOKENS:
        raise InvalidRequest(f"Scaling makes {result:,} tokens. The limit is {MAX_TOKENS:,}.")
    return result
