"""A job's state inside one engine, and the chunk of it that a step computes."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from phasesplit.core.events import Ended, Job
from phasesplit.core.images import Tile
from phasesplit.core.kv.block_hashes import hash_blocks
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.shared_values import SharedPrompt
from phasesplit.core.step_io import ChunkInput, SamplingRow
from phasesplit.engine.scheduling.speculation.draft import NO_DRAFT, Draft, Proposer


@dataclass(eq=False)
class Sequence:
    job: Job
    blocks: MutableSequence[int] = field(default_factory=list)
    """The block table: for every 16 tokens, a block of each layer group, or `NO_BLOCK`.

    It is an `array`, which NumPy copies many times faster than a list.
    """
    num_groups: int = 1
    has_gaps: bool = False
    """Its table lacks blocks that it needs, because the pool was full."""
    state_slot: int = NO_BLOCK
    """For recurrent layers: its own slot, which its chunks write."""
    state_source: int = NO_BLOCK
    """The slot that its next chunk reads: its own, a saved state, or none at the start."""
    state_save_positions: frozenset[int] = frozenset()
    """Where its prefill saves the state. Chunks must end there."""
    leader: "tuple[Sequence, int] | None" = None
    """An earlier prefill with the same prefix, and the position where that will save its state."""
    reply_state_hashes: list[bytes] = field(default_factory=list)
    """The hashes of the last states that were saved during its reply."""
    serial_number: int = field(default_factory=count().__next__)
    """Unique in this process. An attempt's id is unique only within its router."""
    awaiting_kv: bool = field(init=False)
    """Its KV is still being fetched from a prefill worker."""
    token_ids: "array[int]" = field(init=False)
    """The prompt, and then the output so far. An `array`, which the garbage collector skips."""
    num_prefill_tokens: int = field(init=False)
    """The tokens that the job came with: the prompt, and any output of earlier attempts."""
    num_scheduled_tokens: int = 0
    """The tokens that are computed, or are in a step that is still running."""
    num_computed_tokens: int = 0
    """The tokens whose KV is stored in every layer."""
    block_hashes: list[bytes] = field(init=False)
    """The hash of each full block. Empty if the job does not use the prefix cache."""
    num_hashed_blocks: int = 0
    """The leading blocks that came from the prefix cache or have been added to it."""
    num_offered_blocks: int = 0
    """The leading blocks that have been offered to the KV tier."""
    is_loading: bool = False
    """Part of its prompt's KV is being loaded from the tier."""
    cached_tokens: int = 0
    fetch_starts: list[int] = field(default_factory=list)
    """If its KV is fetched: for each layer group, the first token that this worker lacks."""
    num_inflight_tokens: int = 0
    """The tokens that running steps are sure to sample. A draft may add more."""
    first_sampled: SampledToken | None = None
    steps_in_flight: int = 0
    skipped_steps: int = 0
    """The steps that it has missed in a row, because the decodes exceeded the token budget."""
    transfers: int = 0
    """The KV transfers that are reading or writing its blocks."""
    ended: Ended | None = None
    token_mask: bytes = b""
    """One bit for each token that the grammar allows after the first `masked_length` tokens."""
    masked_length: int = 0
    grammar_draft: Draft = NO_DRAFT
    """With a grammar: the draft that follows the first `masked_length` tokens."""
    proposer: Proposer | None = None
    prompt_scores: bytearray = field(default_factory=bytearray)
    embeddings: dict[Tile, Any] = field(default_factory=dict)
    """The embeddings of the image tiles that are encoded and not yet prefilled."""

    def __post_init__(self) -> None:
        self.blocks = array("i", self.blocks)
        job, prompt = self.job, self.job.prompt_ids
        prompt = prompt if isinstance(prompt, SharedPrompt) else SharedPrompt(prompt)
        self.token_ids = prompt + array("i", job.generated_ids)
        self.num_prefill_tokens = len(self.token_ids)
        self.awaiting_kv = bool(job.kv_source)
        self.block_hashes = []
        if scope := job.cache_scope:
            hashes = self.block_hashes = prompt.block_hashes(scope, job.tiles)
            rest = self.token_ids[len(hashes) * BLOCK_TOKENS :]
            hashes += hash_blocks(hashes[-1] if hashes else scope, rest, job.tiles, len(hashes))

    def tiles_between(self, start: int, end: int) -> list[Tile]:
        tiles = self.job.tiles
        if not tiles or start >= tiles[-1].span.stop:
            return []
        return [tile for tile in tiles if tile.span.start < end and start < tile.span.stop]

    def tile_cut_at(self, position: int) -> Tile | None:
        """The bidirectional tile that a chunk ending at `position` would cut in two, if any."""
        tiles = self.tiles_between(position, position)
        return next((tile for tile in tiles if tile.bidirectional), None)

    @property
    def waits_for_image(self) -> bool:
        ahead = self.tiles_between(self.num_scheduled_tokens, self.num_scheduled_tokens + 1)
        return bool(ahead) and ahead[0] not in self.embeddings

    @property
    def waits_for_state(self) -> bool:
        if self.leader is None:
            return False
        leader, position = self.leader
        return leader.num_computed_tokens <= position and not (leader.ended or leader.has_gaps)

    @property
    def max_cached_blocks(self) -> int:
        """The most blocks that may come from the prefix cache."""
        # The last token must be computed to get logits, unless another worker does the prefill.
        reusable_tokens = self.num_prefill_tokens - (not self.job.kv_source)
        return min(len(self.block_hashes), reusable_tokens // BLOCK_TOKENS)

    @property
    def is_at_block_boundary(self) -> bool:
        return self.num_scheduled_tokens == self.num_hashed_blocks * BLOCK_TOKENS

    @property
    def can_match_prefix(self) -> bool:
        return self.is_at_block_boundary and self.num_hashed_blocks < self.max_cached_blocks

    @property
    def next_block_hash(self) -> bytes | None:
        index = self.num_hashed_blocks
        return self.block_hashes[index] if index < len(self.block_hashes) else None

    @property
    def is_prefilling(self) -> bool:
        return self.num_scheduled_tokens < self.num_prefill_tokens

    @property
    def is_streaming(self) -> bool:
        """Whether its caller has had a token, and is waiting here for the next.

        A new request that awaits its KV is not streaming yet: if this worker has prompts to
        compute, the router holds the first token back until the KV is here.
        """
        is_moving_here = self.awaiting_kv and bool(self.job.generated_ids)
        has_begun = is_moving_here or self.length > self.num_prefill_tokens
        return has_begun and not (self.job.prefill_only or self.ended)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_inflight_tokens

    @property
    def lacks_block(self) -> bool:
        return self.has_gaps or self.length > len(self.blocks) // self.num_groups * BLOCK_TOKENS

    @property
    def num_held_blocks(self) -> int:
        return len(self.blocks) - self.blocks.count(NO_BLOCK)

    @property
    def last_length(self) -> int:
        """The length at which this worker stops generating."""
        if self.job.prefill_only:
            return self.num_prefill_tokens + 1
        return len(self.job.prompt_ids) + self.job.sampling.max_tokens

    @property
    def num_kv_tokens(self) -> int:
        """The tokens that need room in the cache. Its last token here is never computed."""
        return min(self.length, self.last_length - 1)

    @property
    def needs_mask(self) -> bool:
        return self.masked_length < len(self.token_ids) < self.last_length

    @property
    def num_schedulable_tokens(self) -> int:
        """The tokens to compute before the next can be sampled, or 0 if it cannot run now."""
        if self.ended or self.awaiting_kv or self.is_loading or self.length >= self.last_length:
            return 0
        # A mask that depends on a token in flight is awaited later, just before sampling.
        # That may compute a token twice, which a recurrent state does not allow.
        if self.job.sampling.grammar:
            needed_length = len(self.token_ids) if self.state_slot == NO_BLOCK else self.length
            if self.masked_length < needed_length:
                return 0
        # A draft in flight is scheduled past the length, and nothing can follow it yet.
        return max(0, self.length - self.num_scheduled_tokens)


class ScheduledChunk(NamedTuple):
    """The positions [start, end) of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    is_prefill: bool
    """Otherwise it is a decode. A prefill chunk may also be a single token."""
    samples: bool
    """It includes the sequence's last token, so the next is sampled after that."""
    follows_step: bool
    """Its one token is still on the device, sampled by the previous step."""
    state_slots: tuple[int, int] = (NO_BLOCK, NO_BLOCK)
    """As in `ChunkInput`."""
    draft: Draft = NO_DRAFT
    """Its last tokens, which are only guesses. A token is sampled after each of them too."""

    @property
    def known_end(self) -> int:
        """Where its draft begins."""
        return self.end - len(self.draft.token_ids)

    @property
    def sampling(self) -> SamplingParams:
        return self.sequence.job.sampling

    @property
    def next_position(self) -> int:
        """The index in the reply of the first token that it samples."""
        return self.known_end - len(self.sequence.job.prompt_ids)

    @property
    def has_images(self) -> bool:
        return bool(self.sequence.tiles_between(self.start, self.end))

    @property
    def lacks_mask(self) -> bool:
        """Whether it samples under a grammar whose mask for that position is not ready."""
        has_grammar = self.samples and bool(self.sampling.grammar)
        return has_grammar and self.sequence.masked_length < self.known_end

    def to_input(self) -> ChunkInput:
        """Copy out what the model runner needs to compute this chunk."""
        sequence, start, end = self.sequence, self.start, self.end
        job, token_ids = sequence.job, sequence.token_ids[start:end]
        token_ids.extend(self.draft.token_ids)
        is_scored = job.sampling.prompt_logprobs is not None and not job.generated_ids
        return ChunkInput(
            start,
            end,
            () if self.follows_step else token_ids,
            sequence.blocks[: blocks_for(end) * sequence.num_groups],
            sequence.serial_number,
            self._sampling_rows() if self.samples else (),
            [(tile, sequence.embeddings[tile]) for tile in sequence.tiles_between(start, end)],
            job.prompt_ids[start + 1 : end + 1] if is_scored else (),
            job.sampling.prompt_logprobs or 0,
            self.state_slots,
        )

    def _sampling_rows(self) -> list[SamplingRow]:
        sequence, draft, position = self.sequence, self.draft, self.next_position
        job, ids, number = sequence.job, sequence.token_ids, sequence.serial_number
        if draft.token_ids and job.sampling.has_penalty:
            ids = ids + array("i", draft.token_ids)
        masks = [sequence.token_mask, *(draft.masks or [b""] * len(draft.token_ids))]
        return [
            SamplingRow(job.sampling, position + i, len(job.prompt_ids), ids, mask, number, i)
            for i, mask in enumerate(masks)
        ]


Step = list[ScheduledChunk]
"""One forward pass. Decode chunks come first, and among them those of one token."""


def inputs_of(step: Step) -> list[ChunkInput]:
    return [chunk.to_input() for chunk in step]
