"""The state slots of recurrent layers, and the prefix cache of saved states.

A state sums up every token before it, so a cached prefix is usable only where a state was saved.
That is near the end of each prompt, at the end of each reply, and where a prompt branches from an
earlier one.

Nothing is copied to save a state. A chunk reads one slot and writes one, usually the same. To save
the state at its start, it is given a new slot to write, and the old one goes to the cache. A chunk
with a draft gets a new slot too, so that the old state is still there if the draft is rejected.
"""

import bisect
from collections.abc import Iterable

from phasesplit.core.kv.block_hashes import group_hash
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import NO_BLOCK, prompt_state_blocks
from phasesplit.engine.scheduling.block_pool import BlockPool
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence

SLOTS_PER_SEQUENCE = 2
"""One for its own state, and one for the saved state that it starts from or is saving."""
_MIN_BRANCH_BLOCKS = 3
"""A branch point is saved only if it is this far past the saved state before it."""


class StateManager:
    def __init__(self, slots: int, group: int) -> None:
        self.pool = BlockPool(slots)
        self._group = group

    def allocate(self, sequence: Sequence) -> bool:
        if self.pool.free_blocks:
            (sequence.state_slot,) = self.pool.take(1)
        return sequence.state_slot != NO_BLOCK

    def plan_saves(self, sequence: Sequence, resumable_blocks: int, kv_blocks: int) -> None:
        """Choose where a prefill saves its state. Its prompt branches where its cached KV ends."""
        saves = {prompt_state_blocks(sequence.num_prefill_tokens)}
        if kv_blocks - resumable_blocks >= _MIN_BRANCH_BLOCKS:
            saves.add(kv_blocks)
        sequence.state_save_positions |= {blocks * BLOCK_TOKENS for blocks in saves if blocks}

    def follow(self, sequence: Sequence, others: Iterable[Sequence]) -> None:
        """Have a new prefill wait for the one that shares its longest uncomputed prefix."""
        best_blocks = sequence.num_hashed_blocks + _MIN_BRANCH_BLOCKS - 1
        for other in others:
            if other.is_prefilling and not (other.awaiting_kv or other.ended):
                limit = min(
                    sequence.max_cached_blocks, prompt_state_blocks(other.num_prefill_tokens)
                )
                blocks = _common_blocks(sequence, other, min(limit, len(other.block_hashes)))
                if blocks > best_blocks and other.num_scheduled_tokens <= blocks * BLOCK_TOKENS:
                    best_blocks, sequence.leader = blocks, (other, blocks * BLOCK_TOKENS)
        if sequence.leader:
            leader, position = sequence.leader
            leader.state_save_positions |= {position}

    def resume_from(self, sequence: Sequence, blocks: int) -> None:
        """Have the sequence's next chunk start from the state saved after this many blocks."""
        (slot,) = self.pool.acquire_cached([self._hash(sequence, blocks)])
        self._release_source(sequence)
        sequence.state_source = slot

    def fork(self, sequence: Sequence) -> bool:
        """Have the sequence's next chunk write another slot than it reads, if one is free."""
        if sequence.state_source == sequence.state_slot and self.pool.free_blocks:
            (sequence.state_slot,) = self.pool.take(1)
        return sequence.state_source != sequence.state_slot

    def begin(self, chunk: ScheduledChunk) -> ScheduledChunk:
        """Return the chunk with the slots that it reads and writes."""
        sequence, source = chunk.sequence, chunk.sequence.state_source
        if self._is_saved(chunk):
            self._forget_older_reply_states(sequence)
            self.fork(sequence)
        sequence.state_source = sequence.state_slot
        return chunk._replace(state_slots=(source, sequence.state_slot))

    def commit(self, chunk: ScheduledChunk, is_rejected: bool) -> None:
        sequence, blocks = chunk.sequence, chunk.start // BLOCK_TOKENS
        source, target = chunk.state_slots
        if source in (target, NO_BLOCK):
            return
        if self._is_saved(chunk) and blocks <= sequence.num_hashed_blocks:
            state_hash = self._hash(sequence, blocks)
            if not (chunk.is_prefill or self.pool.is_cached(state_hash)):
                sequence.reply_state_hashes.append(state_hash)
            self.pool.cache_block(source, state_hash, sequence.job.is_redundant_copy)
        if is_rejected:
            sequence.state_source = source
        else:
            self.pool.release([source])

    def free(self, sequence: Sequence) -> None:
        sequence.leader = None
        self._release_source(sequence)
        if sequence.state_slot != NO_BLOCK:
            self.pool.release([sequence.state_slot])
        self._forget_older_reply_states(sequence)
        # The router assumed that the prompt's state would be saved here.
        blocks = prompt_state_blocks(sequence.num_prefill_tokens)
        if blocks and sequence.block_hashes:
            self.pool.report_again([self._hash(sequence, blocks)])

    @staticmethod
    def _is_saved(chunk: ScheduledChunk) -> bool:
        """Whether the state at the chunk's start is worth saving. A reply may end at any block."""
        if chunk.is_prefill:
            return chunk.start in chunk.sequence.state_save_positions
        return bool(chunk.sequence.job.cache_scope) and chunk.start % BLOCK_TOKENS == 0

    def _forget_older_reply_states(self, sequence: Sequence) -> None:
        """Drop all but the last of a reply's saved states, before they push out useful ones.

        So a running reply has two. A migration starts a few tokens behind, and may need the older.
        """
        while len(sequence.reply_state_hashes) > 1:
            self.pool.evict_if_idle(sequence.reply_state_hashes.pop(0))

    def _release_source(self, sequence: Sequence) -> None:
        if sequence.state_source not in (sequence.state_slot, NO_BLOCK):
            self.pool.release([sequence.state_source])

    def _hash(self, sequence: Sequence, blocks: int) -> bytes:
        return group_hash(sequence.block_hashes[blocks - 1], self._group)


def _common_blocks(first: Sequence, second: Sequence, limit: int) -> int:
    """A block's hash covers all earlier blocks, so bisection works."""
    ours, theirs = first.block_hashes, second.block_hashes
    return bisect.bisect(range(limit), False, key=lambda index: ours[index] != theirs[index])
