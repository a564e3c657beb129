"""Gives each sequence the KV blocks and the state slot that its layer groups need.

It also does prefix caching: a sequence reuses cached blocks, and adds its own full blocks to the
cache. `core/kv/cache_rules.py` has the rules, and `state_manager.py` the recurrent layers' part.
"""

from array import array
from collections.abc import Iterable
from itertools import takewhile

from phasesplit.core.kv.block_hashes import group_hash, hash_blocks
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.cache_rules import NO_BLOCK, CacheRules, IsCached
from phasesplit.engine.scheduling.block_pool import BlockPool, CacheState
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step
from phasesplit.engine.scheduling.state_manager import StateManager


class KvManager:
    def __init__(self, total_blocks: int, rules: CacheRules, state_slots: int) -> None:
        self.rules = rules
        self.pool = BlockPool(total_blocks)
        self.states = StateManager(state_slots, rules.state_group)
        self._groups = range(rules.num_groups)
        self._full_groups = self._groups[: rules.num_full_groups]
        self._window_groups = self._groups[rules.num_full_groups :]

    def allocate(self, sequence: Sequence, donor: Sequence | None) -> bool:
        """Give a new sequence what its prompt needs. If that fails, the caller must `free` it."""
        self._extend_table(sequence)
        if not (donor and self._inherit(sequence, donor)):
            self._match_prefix(sequence)
        if sequence.awaiting_kv:
            self._share_windows(sequence)
        return self.grow(sequence) and (not self.rules.has_state or self.states.allocate(sequence))

    def grow(self, sequence: Sequence) -> bool:
        """Allocate all the blocks that the sequence lacks, or none if too few are free."""
        self._extend_table(sequence)
        table, width, missing = sequence.blocks, len(self._groups), []
        position = self._window_position(sequence)
        for group in self._groups:
            for index in reversed(self.rules.held_range(group, position, sequence.num_kv_tokens)):
                if table[index * width + group] != NO_BLOCK:
                    break
                missing.append(index * width + group)
        sequence.has_gaps = len(missing) > self.pool.free_blocks
        if not sequence.has_gaps:
            for entry, block in zip(sorted(missing), self.pool.take(len(missing)), strict=True):
                table[entry] = block
        return not sequence.has_gaps

    def match_prefix(self, sequence: Sequence) -> None:
        """Skip the next tokens of a running prefill, if another sequence has since cached them."""
        if self._match_prefix(sequence):
            self.grow(sequence)

    def begin_step(self, step: Step) -> Step:
        return list(map(self.states.begin, step)) if self.rules.has_state else step

    def reserve_draft(self, chunk: ScheduledChunk, tokens: int) -> int:
        """Make room for a draft after a decode chunk, without preempting. Return what fits."""
        sequence, width = chunk.sequence, len(self._groups)
        room_tokens = -chunk.end % BLOCK_TOKENS
        if self.rules.has_state:  # The state is saved at block boundaries, so chunks end there.
            return min(tokens, room_tokens) if room_tokens and self.states.fork(sequence) else 0
        if tokens > room_tokens and self.pool.free_blocks >= width:
            sequence.blocks.extend(self.pool.take(width))
            room_tokens += BLOCK_TOKENS
        return min(tokens, room_tokens)

    def commit(self, chunk: ScheduledChunk, rejected_tokens: int = 0) -> None:
        """Record a computed chunk. The KV of rejected draft tokens counts as never written."""
        sequence, end = chunk.sequence, chunk.end
        if rejected_tokens:
            # A recurrent state cannot be rewound, so its whole chunk is computed again.
            end = chunk.start if self.rules.has_state else end - rejected_tokens
            sequence.num_scheduled_tokens = end
            needed_entries = blocks_for(len(sequence.token_ids)) * len(self._groups)
            self._release(sequence.blocks[needed_entries:])
            del sequence.blocks[needed_entries:]
        self.advance(sequence, end)
        if self.rules.has_state:
            self.states.commit(chunk, is_rejected=bool(rejected_tokens))

    def receive(self, sequence: Sequence) -> None:
        """Record that the KV of a sequence's prompt has arrived from another worker."""
        # A window may have been fetched even where the full-attention groups were cached here.
        self._cache_blocks(sequence, self._window_groups, range(sequence.num_hashed_blocks))
        sequence.state_source = sequence.state_slot
        self.advance(sequence, sequence.num_prefill_tokens)

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Cache the blocks that are now full, and release those that have left their windows."""
        before, sequence.num_computed_tokens = sequence.num_computed_tokens, num_computed_tokens
        if num_computed_tokens // BLOCK_TOKENS > sequence.num_hashed_blocks:
            self._cache_full_blocks(sequence)
        if self._window_groups and before // BLOCK_TOKENS != num_computed_tokens // BLOCK_TOKENS:
            self._slide_windows(sequence, before)
            # Take the blocks for the rest of a prompt at once, before a new job can.
            if num_computed_tokens <= sequence.num_prefill_tokens and not sequence.ended:
                self.grow(sequence)

    def free(self, sequence: Sequence) -> None:
        self._release(sequence.blocks)
        # The router assumed that the whole prompt would be cached here. Correct it for the rest.
        for group in self._groups:
            start = sequence.num_hashed_blocks
            if group in self._window_groups:
                start = self.rules.first_block(group, len(sequence.job.prompt_ids))
            self.pool.report_again(group_hash(h, group) for h in sequence.block_hashes[start:])
        if self.rules.has_state:
            self.states.free(sequence)

    def report_again(self) -> None:
        """Include everything that is cached in the next `changes`."""
        self.pool.report_again()
        self.states.pool.report_again()

    def changes(self, limit: int) -> dict[bytes, CacheState]:
        return self.pool.changes(limit) | self.states.pool.changes(limit)

    def pool_of(self, group: int) -> BlockPool:
        return self.states.pool if group == self.rules.state_group else self.pool

    def is_cached_for(self, sequence: Sequence) -> IsCached:
        hashes = sequence.block_hashes
        return lambda group, index: self.pool_of(group).is_cached(group_hash(hashes[index], group))

    def longest_prefix(self, sequence: Sequence, is_cached: IsCached) -> tuple[int, int]:
        """The blocks of the longest cached prefix that the sequence can continue from.

        The second number is the same if only the full-attention groups are counted.
        """
        start, end = sequence.num_hashed_blocks, sequence.max_cached_blocks
        for group in self._full_groups:
            end = next((index for index in range(start, end) if not is_cached(group, index)), end)
        if sequence.awaiting_kv:  # See `_share_windows` for the rest.
            return end if self._full_groups else start, end
        kv_blocks, end = end, self.rules.resumable_blocks(is_cached, start, end)
        while tile := sequence.tile_cut_at(end * BLOCK_TOKENS):
            end = self.rules.resumable_blocks(is_cached, start, tile.span.start // BLOCK_TOKENS)
        return end, kv_blocks

    def _match_prefix(self, sequence: Sequence) -> bool:
        """Use cached blocks for the sequence's next tokens, and free those that they replace."""
        if not sequence.can_match_prefix:
            return False
        start, end = sequence.num_hashed_blocks, self._cached_prefix_blocks(sequence)
        if end == start:
            return False
        hashes, width = sequence.block_hashes, len(self._groups)
        for group in self._full_groups if sequence.awaiting_kv else self._groups:
            first = max(start, self.rules.first_block(group, end * BLOCK_TOKENS))
            found = self.pool.acquire_cached(group_hash(each, group) for each in hashes[first:end])
            entries = slice(first * width + group, end * width, width)
            self._release(sequence.blocks[entries])
            sequence.blocks[entries] = array("i", found)
        if self.rules.has_state and not sequence.awaiting_kv:
            self.states.resume_from(sequence, end)
        sequence.num_hashed_blocks = end
        sequence.cached_tokens += (end - start) * BLOCK_TOKENS
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = end * BLOCK_TOKENS
        self._slide_windows(sequence, start * BLOCK_TOKENS)
        return True

    def _cached_prefix_blocks(self, sequence: Sequence) -> int:
        end, kv_blocks = self.longest_prefix(sequence, self.is_cached_for(sequence))
        if self.rules.has_state and not sequence.awaiting_kv:
            self.states.plan_saves(sequence, end, kv_blocks)
        return end

    def _share_windows(self, sequence: Sequence) -> None:
        """Use the cached start of each window of a prompt that is fetched, and fetch the rest."""
        sequence.fetch_starts = [sequence.cached_tokens] * len(self._full_groups)
        for group in self._window_groups:
            first = self.rules.first_block(group, sequence.num_prefill_tokens)
            hashes = (group_hash(each, group) for each in sequence.block_hashes[first:])
            found = self.pool.acquire_cached(list(takewhile(self.pool.is_cached, hashes)))
            for index, block in enumerate(found, first):
                sequence.blocks[index * len(self._groups) + group] = block
            sequence.fetch_starts.append((first + len(found)) * BLOCK_TOKENS)

    def _inherit(self, sequence: Sequence, donor: Sequence) -> bool:
        """Share the full blocks of a sequence with the same tokens, cached or not.

        Return False if the donor's windows or state have moved past those tokens.
        """
        if self.rules.has_state:
            return False
        # The last token must be computed to get logits.
        end = min(donor.num_computed_tokens, sequence.num_prefill_tokens - 1) // BLOCK_TOKENS
        while tile := sequence.tile_cut_at(end * BLOCK_TOKENS):
            end = tile.span.start // BLOCK_TOKENS
        width = len(self._groups)
        firsts = (self.rules.first_block(group, end * BLOCK_TOKENS) for group in self._groups)
        parts = [slice(first * width + i, end * width, width) for i, first in enumerate(firsts)]
        if any(NO_BLOCK in donor.blocks[part] for part in parts):
            return False
        for part in parts:
            sequence.blocks[part] = donor.blocks[part]
            self.pool.share(donor.blocks[part])
        sequence.num_hashed_blocks = min(end, donor.num_hashed_blocks)
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = end * BLOCK_TOKENS
        return True

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        job, block_hashes = sequence.job, sequence.block_hashes
        # An ended sequence drops the tokens of its last steps, so it may have more KV than tokens.
        end = min(sequence.num_computed_tokens, len(sequence.token_ids)) // BLOCK_TOKENS
        if job.cache_scope and end > sequence.num_hashed_blocks:
            unhashed_ids = sequence.token_ids[len(block_hashes) * BLOCK_TOKENS : end * BLOCK_TOKENS]
            parent = block_hashes[-1] if block_hashes else job.cache_scope
            block_hashes += hash_blocks(parent, unhashed_ids, job.tiles, len(block_hashes))
            self._cache_blocks(sequence, self._groups, range(sequence.num_hashed_blocks, end))
            sequence.num_hashed_blocks = end

    def _cache_blocks(self, sequence: Sequence, groups: range, indexes: range) -> None:
        for group in groups:
            for index in indexes:
                if (block := sequence.blocks[index * len(self._groups) + group]) != NO_BLOCK:
                    block_hash = group_hash(sequence.block_hashes[index], group)
                    self.pool.cache_block(block, block_hash, sequence.job.is_redundant_copy)

    def _slide_windows(self, sequence: Sequence, from_tokens: int) -> None:
        """Release the blocks that have left the windows since `from_tokens` were computed."""
        table, width, first_block = sequence.blocks, len(self._groups), self.rules.first_block
        start, stop = from_tokens, sequence.num_computed_tokens
        for group in self._window_groups:
            for index in range(first_block(group, start), first_block(group, stop)):
                self._release([table[index * width + group]])
                table[index * width + group] = NO_BLOCK

    def _extend_table(self, sequence: Sequence) -> None:
        entries = blocks_for(sequence.num_kv_tokens) * len(self._groups)
        sequence.blocks.extend([NO_BLOCK] * (entries - len(sequence.blocks)))

    def _release(self, entries: Iterable[int]) -> None:
        self.pool.release([block for block in entries if block != NO_BLOCK])

    @staticmethod
    def _window_position(sequence: Sequence) -> int:
        """A sequence whose KV is fetched needs only the windows at the end of its prompt."""
        return sequence.num_prefill_tokens if sequence.awaiting_kv else sequence.num_computed_tokens
