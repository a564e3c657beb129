"""The pool of KV blocks: reference counts, the prefix cache's hash table, and LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import islice

_REDUNDANT_SHARE = 1 / 32
"""Blocks that another worker also caches are evicted first once they exceed this share of the pool.
"""


class CacheState(Enum):
    """Whether the prefix cache has a block for a hash, and whether a sequence holds that block."""

    IDLE = auto()
    USED = auto()
    ABSENT = auto()


class BlockPool:
    def __init__(self, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        # A stack, so that a pool which is never full never touches most of its memory.
        self._empty = list(reversed(range(total_blocks)))
        self._ref_counts = [0] * total_blocks
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._redundant: set[int] = set()
        # Cached blocks that no sequence uses, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._evictable_redundant: OrderedDict[int, None] = OrderedDict()
        self._unreported: set[bytes] = set()
        self._watched: set[bytes] = set()

    @property
    def cached_blocks(self) -> int:
        return len(self._evictable) + len(self._evictable_redundant)

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + self.cached_blocks

    @property
    def used_blocks(self) -> int:
        return self.total_blocks - self.free_blocks

    def take(self, count: int) -> list[int]:
        assert count <= self.free_blocks
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def acquire_cached(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Take a reference to the cached block of each hash, which must have one."""
        blocks = []
        for block_hash in block_hashes:
            block = self._block_by_hash[block_hash]
            if not self._ref_counts[block]:
                del self._lru_list(block)[block]
                self._unreported.add(block_hash)
            self._redundant.discard(block)  # It has had a hit here, so it is worth keeping.
            self._ref_counts[block] += 1
            blocks.append(block)
        return blocks

    def watch(self, block_hash: bytes) -> int:
        """Return a cached block, to be read without holding it."""
        self._watched.add(block_hash)
        return self._block_by_hash[block_hash]

    def unwatch(self, block_hash: bytes) -> bool:
        """Return whether the block has stayed in the cache since `watch`."""
        has_stayed = block_hash in self._watched
        self._watched.discard(block_hash)
        return has_stayed

    def share(self, blocks: Iterable[int]) -> None:
        """Take another reference to blocks that are in use."""
        for block in blocks:
            self._ref_counts[block] += 1

    def cache_block(self, block: int, block_hash: bytes, is_redundant: bool) -> None:
        """Add a full block to the prefix cache, unless another block already has its hash."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash], self._hash_by_block[block] = block, block_hash
            self._unreported.add(block_hash)
            if is_redundant:
                self._redundant.add(block)

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that later blocks are evicted first. They are useless without the prefix.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._lru_list(block)[block] = None
                self._unreported.add(self._hash_by_block[block])
            else:
                self._empty.append(block)

    def evict_if_idle(self, block_hash: bytes) -> None:
        if self._state_of(block_hash) is CacheState.IDLE:
            block = self._block_by_hash[block_hash]
            del self._lru_list(block)[block]
            self._uncache(block)
            self._empty.append(block)

    def report_again(self, block_hashes: Iterable[bytes] | None = None) -> None:
        """Include these hashes in the next `changes`. By default, include all cached ones."""
        self._unreported.update(self._block_by_hash if block_hashes is None else block_hashes)

    def changes(self, limit: int) -> dict[bytes, CacheState]:
        """Return the state of up to `limit` hashes for which it has changed since the last call."""
        changes = {each: self._state_of(each) for each in islice(self._unreported, limit)}
        self._unreported = self._unreported.difference(changes)
        return changes

    def _state_of(self, block_hash: bytes) -> CacheState:
        if (block := self._block_by_hash.get(block_hash)) is None:
            return CacheState.ABSENT
        return CacheState.USED if self._ref_counts[block] else CacheState.IDLE

    def _lru_list(self, block: int) -> OrderedDict[int, None]:
        return self._evictable_redundant if block in self._redundant else self._evictable

    def _evict(self) -> int:
        redundant, others = self._evictable_redundant, self._evictable
        is_over_share = len(redundant) > self.total_blocks * _REDUNDANT_SHARE
        block, _ = (redundant if is_over_share or not others else others).popitem(last=False)
        self._uncache(block)
        return block

    def _uncache(self, block: int) -> None:
        self._redundant.discard(block)
        block_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[block_hash]
        self._watched.discard(block_hash)
        self._unreported.add(block_hash)
