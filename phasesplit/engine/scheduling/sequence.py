"""A job's state inside one engine, and the slice of it that a step computes."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from phasesplit.core.block_hashes import hash_blocks
from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.events import Ended, Job
from phasesplit.core.images import Tile
from phasesplit.core.sampling import SampledToken, SamplingParams


@dataclass(eq=False)
class Sequence:
    job: Job
    blocks: MutableSequence[int] = field(default_factory=list)
    """Held as an array, which a step copies into its block table many times faster than a list."""
    serial_number: int = field(default_factory=count().__next__)
    """Unique in this process. An attempt's id is unique only to its router."""
    awaiting_kv: bool = field(init=False)
    token_ids: list[int] = field(init=False)
    num_prefill_tokens: int = field(init=False)
    """The tokens that the job came with. Their KV is what a hand-off moves."""
    num_scheduled_tokens: int = 0
    """Counts steps that have been planned, whether or not they have run."""
    num_computed_tokens: int = 0
    """Those whose KV is complete."""
    block_hashes: list[bytes] = field(init=False)
    """Of its full blocks, if it uses the cache."""
    num_hashed_blocks: int = 0
    """How many came from the cache or have been offered to it."""
    cached_tokens: int = 0
    num_inflight_tokens: int = 0
    """Tokens that steps in flight will sample."""
    first_sampled: SampledToken | None = None
    steps_in_flight: int = 0
    transfers: int = 0
    ended: Ended | None = None
    token_mask: bytes = b""
    """A bit for each token that its grammar allows after the first `masked_length`."""
    masked_length: int = 0
    prompt_scores: bytearray = field(default_factory=bytearray)
    embeddings: dict[Tile, Any] = field(default_factory=dict)
    """Of the tiles that are encoded and not yet computed."""

    def __post_init__(self) -> None:
        self.blocks = array("i", self.blocks)
        self.token_ids = [*self.job.prompt_ids, *self.job.generated_ids]
        self.num_prefill_tokens = len(self.token_ids)
        self.awaiting_kv = bool(self.job.kv_source)
        scope = self.job.cache_scope
        self.block_hashes = hash_blocks(scope, self.token_ids, self.job.tiles) if scope else []

    def tiles_between(self, start: int, end: int) -> list[Tile]:
        tiles = self.job.tiles
        if not tiles or start >= tiles[-1].span.stop:
            return []
        return [tile for tile in tiles if tile.span.start < end and start < tile.span.stop]

    def tile_cut_at(self, position: int) -> Tile | None:
        """The tile that a boundary here would divide, if it is one that must stay whole."""
        return next(
            (tile for tile in self.tiles_between(position, position) if tile.bidirectional), None
        )

    @property
    def waits_for_image(self) -> bool:
        ahead = self.tiles_between(self.num_scheduled_tokens, self.num_scheduled_tokens + 1)
        return bool(ahead) and ahead[0] not in self.embeddings

    @property
    def max_cached_blocks(self) -> int:
        """To sample, the last token must be computed, unless another worker does that."""
        return min(
            len(self.block_hashes),
            (self.num_prefill_tokens - (not self.job.kv_source)) // BLOCK_TOKENS,
        )

    @property
    def is_at_block_boundary(self) -> bool:
        return self.num_scheduled_tokens == self.num_hashed_blocks * BLOCK_TOKENS

    @property
    def can_match_prefix(self) -> bool:
        return self.is_at_block_boundary and self.num_hashed_blocks < self.max_cached_blocks

    @property
    def next_block_hash(self) -> bytes | None:
        return (
            self.block_hashes[self.num_hashed_blocks]
            if self.num_hashed_blocks < len(self.block_hashes)
            else None
        )

    @property
    def is_streaming(self) -> bool:
        """Whether a caller has its first token, or may have, and waits here for the next."""
        has_begun = self.awaiting_kv or self.length > self.num_prefill_tokens
        return has_begun and not (self.job.prefill_only or self.ended)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_inflight_tokens

    @property
    def lacks_block(self) -> bool:
        return self.length > len(self.blocks) * BLOCK_TOKENS

    @property
    def last_length(self) -> int:
        if self.job.prefill_only:
            return self.num_prefill_tokens + 1
        return len(self.job.prompt_ids) + self.job.sampling.max_tokens

    @property
    def needs_mask(self) -> bool:
        return self.masked_length < len(self.token_ids) < self.last_length

    @property
    def num_schedulable_tokens(self) -> int:
        """How many tokens must be computed before the next can be sampled, if one is wanted."""
        if self.ended or self.awaiting_kv or self.length >= self.last_length:
            return 0
        # The mask that follows a token in flight is awaited later, just before sampling.
        if self.job.sampling.grammar and self.masked_length < len(self.token_ids):
            return 0
        return self.length - self.num_scheduled_tokens


class ScheduledChunk(NamedTuple):
    """Positions [start, end) of one sequence."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    follows_step: bool
    """Its one token is still on the device, sampled by the step before."""

    @property
    def sampling(self) -> SamplingParams:
        return self.sequence.job.sampling

    @property
    def next_position(self) -> int:
        """The position of the token that it samples, counted from the end of the prompt."""
        return self.end - len(self.sequence.job.prompt_ids)

    @property
    def lacks_mask(self) -> bool:
        """It samples under a grammar, and the mask for that position is not ready."""
        has_grammar = self.samples and bool(self.sampling.grammar)
        return has_grammar and self.sequence.masked_length < self.end


Step = list[ScheduledChunk]
