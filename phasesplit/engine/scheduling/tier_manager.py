"""The scheduler's side of the KV tier: which cached blocks to save, and which to load for a prompt.

The tier is a second level of the prefix cache, with the same keys. A load fills the first level,
and the ordinary prefix match does the rest. `engine/tier` moves the bytes.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from phasesplit.core.events import TierReport
from phasesplit.core.kv.block_hashes import group_hash, short_hash
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import prompt_state_blocks
from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine.scheduling.kv_manager import KvManager
from phasesplit.engine.scheduling.sequence import Sequence

_PRIOR_BYTES, _PRIOR_S = 32e6, 0.032
"""Until loads have been timed, it is as if one had run at 1 GB/s."""
_SMOOTHING = 0.2
_SAVE_EVERY_BLOCKS = 16
"""A reply is saved in runs of this many blocks, because each save has a fixed cost."""


class TierEntry(NamedTuple):
    """One layer group's block, or one recurrent state, on its way to or from the tier."""

    key: bytes
    group: int
    block: int
    """Its block in the pool, or its state slot."""


class TierLoad(NamedTuple):
    entries: list[TierEntry]
    recompute_s: float
    """The predicted time to compute them instead."""


class TierManager:
    def __init__(self, kv: KvManager, tier_id: str, entry_bytes: list[int]) -> None:
        """`entry_bytes` is by layer group, with the recurrent state last."""
        self.entry_bytes = entry_bytes
        self.loads: dict[Sequence, TierLoad] = {}
        self._kv, self._rules, self._tier_id = kv, kv.rules, tier_id
        self._keys: set[bytes] = set()
        """What the tier holds, as far as this worker knows."""
        self._unreported: set[bytes] = set()
        self._unsaved: OrderedDict[bytes, int] = OrderedDict()
        """The group of each key that waits to be saved, oldest first."""
        self.forget_speed()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def update(self, is_stored: Mapping[bytes, bool]) -> None:
        """Record what this worker or another has added to the tier, or removed from it."""
        self._keys.difference_update(is_stored)
        self._keys.update(filter(is_stored.__getitem__, is_stored))
        self._unreported.update(is_stored)

    def report_again(self) -> None:
        self._unreported |= self._keys

    def report(self, max_hashes: int) -> TierReport:
        changed = set(islice(self._unreported, max_hashes))
        self._unreported = self._unreported - changed
        groups = self._rules.num_full_groups or self._rules.num_groups
        token_bytes = sum(self.entry_bytes[:groups]) / BLOCK_TOKENS
        return TierReport(
            self._tier_id,
            self._load_s(token_bytes),
            list(map(short_hash, changed & self._keys)),
            list(map(short_hash, changed - self._keys)),
        )

    def offer_new_blocks(self, sequence: Sequence) -> None:
        """Call this after each of a sequence's chunks."""
        computed, prefill = sequence.num_computed_tokens, sequence.num_prefill_tokens
        new_blocks = sequence.num_hashed_blocks - sequence.num_offered_blocks
        if computed == prefill:
            self.offer_all(sequence)
        elif computed < prefill or new_blocks >= _SAVE_EVERY_BLOCKS:
            self._offer_full_attention(sequence)

    def offer_all(self, sequence: Sequence) -> None:
        """Also offer the windows and states from which a later prompt is likely to go on."""
        self._offer_full_attention(sequence)
        if self._rules.is_full_attention:
            return
        end, is_cached = sequence.num_hashed_blocks, self._kv.is_cached_for(sequence)
        branches = (sequence.cached_tokens, *sequence.state_save_positions)
        points = {end, prompt_state_blocks(sequence.num_prefill_tokens)}
        for point in points.union(tokens // BLOCK_TOKENS for tokens in branches):
            resumable = self._rules.resumable_blocks(is_cached, 0, min(point, end))
            self._offer(sequence, self._window_and_state_indexes(0, resumable))

    def begin_save(self, max_bytes: int, is_fresh: Callable[[bytes], bool]) -> list[TierEntry]:
        """Take the next entries to save, all of one group. `finish_save` must follow their copy.

        Their blocks are not held meanwhile, so a slow save can never keep a request waiting.
        """
        entries: list[TierEntry] = []
        while self._unsaved:
            key, group = next(iter(self._unsaved.items()))
            is_full = (len(entries) + 1) * self.entry_bytes[group] > max_bytes
            if entries and (is_full or group != entries[0].group):
                break
            del self._unsaved[key]
            pool = self._kv.pool_of(group)
            if pool.is_cached(key) and not is_fresh(key):
                entries.append(TierEntry(key, group, pool.watch(key)))
        return entries

    def finish_save(self, entries: list[TierEntry]) -> list[bool]:
        """Return whether each copy is good. One whose block was evicted meanwhile is not."""
        return [self._kv.pool_of(each.group).unwatch(each.key) for each in entries]

    def begin_load(self, sequence: Sequence, cost_model: StepCostModel) -> bool:
        """Add a new sequence to `loads`, if the tier has more of its prompt and is quicker."""
        if sequence.awaiting_kv or not sequence.can_match_prefix:
            return False
        start, end = sequence.num_hashed_blocks, self._prefix_in(self._keys, sequence)
        own = list(self._full_attention_indexes(start, end))
        others = list(self._window_and_state_indexes(start, end))
        recompute_s = cost_model.prefill_s(start * BLOCK_TOKENS, end * BLOCK_TOKENS)
        if self._load_s(sum(self.entry_bytes[group] for group, _ in own + others)) >= recompute_s:
            return False
        pools = [self._kv.pool_of(group) for group, _ in others]
        if any(pools.count(pool) > pool.free_blocks for pool in set(pools)):
            return False
        # The sequence already has its full-attention blocks, but no window so far ahead.
        blocks = [sequence.blocks[index * sequence.num_groups + group] for group, index in own]
        blocks += [pool.take(1)[0] for pool in pools]
        entries = [
            TierEntry(group_hash(sequence.block_hashes[index], group), group, block)
            for (group, index), block in zip(own + others, blocks, strict=True)
        ]
        self.loads[sequence] = TierLoad(entries, recompute_s)
        return True

    def finish_load(self, sequence: Sequence, loaded: Collection[bytes]) -> int:
        """Put what was loaded in the prefix cache, and return the tokens that it saves."""
        entries = self.loads.pop(sequence).entries
        cached = {e.key for e in entries if self._kv.pool_of(e.group).is_cached(e.key)}
        start, end = sequence.num_hashed_blocks, self._prefix_in(cached.union(loaded), sequence)
        # The sequence will compute the blocks after `end`, so those must not be shared.
        indexes = self._full_attention_indexes(start, end)
        usable = {group_hash(sequence.block_hashes[index], group) for group, index in indexes}
        for key, group, block in entries:
            pool, is_own = self._kv.pool_of(group), group < self._rules.num_full_groups
            if key in loaded and (key in usable or not is_own):
                pool.cache_block(block, key, is_redundant=False)
            if not is_own:
                pool.release([block])
        return (end - start) * BLOCK_TOKENS

    def record_speed(self, size_bytes: int, took_s: float) -> None:
        self._timed_bytes += size_bytes - self._timed_bytes * _SMOOTHING
        self._timed_s += took_s - self._timed_s * _SMOOTHING

    def forget_speed(self) -> None:
        self._timed_bytes, self._timed_s = _PRIOR_BYTES, _PRIOR_S
        self.is_stalled = False

    def _load_s(self, size_bytes: float) -> float:
        return math.inf if self.is_stalled else size_bytes * self._timed_s / self._timed_bytes

    def _prefix_in(self, keys: Collection[bytes], sequence: Sequence) -> int:
        hashes = sequence.block_hashes
        return self._kv.longest_prefix(sequence, lambda g, i: group_hash(hashes[i], g) in keys)[0]

    def _offer_full_attention(self, sequence: Sequence) -> None:
        start, sequence.num_offered_blocks = sequence.num_offered_blocks, sequence.num_hashed_blocks
        self._offer(sequence, self._full_attention_indexes(start, sequence.num_hashed_blocks))

    def _offer(self, sequence: Sequence, indexes: Iterator[tuple[int, int]]) -> None:
        # If more wait than the pool holds, the disk is behind and the oldest are evicted anyway.
        if len(self._unsaved) <= self._kv.pool.total_blocks + self._kv.states.pool.total_blocks:
            self._unsaved |= {group_hash(sequence.block_hashes[i], g): g for g, i in indexes}

    def _full_attention_indexes(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The (group, block index) of each entry that takes a prefix from `start` to `end`."""
        return ((g, i) for g in range(self._rules.num_full_groups) for i in range(start, end))

    def _window_and_state_indexes(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        rules = self._rules
        for group in range(rules.num_full_groups, rules.num_groups):
            first = max(start, rules.first_block(group, end * BLOCK_TOKENS))
            yield from ((group, index) for index in range(first, end))
        if rules.has_state and end > start:
            yield rules.state_group, end - 1
