"""Which KV blocks are free, which are shared, and which are kept in case they are wanted again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

_SPARE_SHARE = 1 / 32
"""Of the pool, for blocks that another worker keeps too."""


class BlockPool:
    def __init__(self, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        # A stack, so that a pool which is never full never touches most of its memory.
        self._empty = list(reversed(range(total_blocks)))
        self._holders = [0] * total_blocks
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._spares: set[int] = set()
        # Blocks with a key and no holder, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_spares: OrderedDict[int, None] = OrderedDict()
        self._unreported: set[bytes] = set()

    @property
    def cached_blocks(self) -> int:
        return len(self._idle) + len(self._idle_spares)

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
            self._holders[block] = 1
        return blocks

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Hold the blocks of these keys, up to the first that is missing."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            if not self._holders[block]:
                del self._idle_list(block)[block]
            self._spares.discard(block)  # It has proved useful here.
            self._holders[block] += 1
            blocks.append(block)
        return blocks

    def publish(self, block: int, key: bytes, is_spare: bool) -> None:
        """Offer a held block that will not change again. A second copy stays private."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key
            self._unreported.add(key)
            if is_spare:
                self._spares.add(block)

    def release(self, blocks: Sequence[int]) -> None:
        # The end of a chain is evicted first, since it is of no use without the start.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._idle_list(block)[block] = None
            else:
                self._empty.append(block)

    def report_again(self, keys: Iterable[bytes] | None = None) -> None:
        """Have `changes` say whether these keys are here. By default, all that are."""
        self._unreported.update(self._block_of if keys is None else keys)

    def changes(self, limit: int) -> dict[bytes, bool]:
        """Whether each key is here, for those that came or went since the last call."""
        changes = {key: key in self._block_of for key in islice(self._unreported, limit)}
        self._unreported = self._unreported.difference(changes)
        return changes

    def _idle_list(self, block: int) -> OrderedDict[int, None]:
        return self._idle_spares if block in self._spares else self._idle

    def _evict(self) -> int:
        has_many_spares = len(self._idle_spares) > self.total_blocks * _SPARE_SHARE
        block, _ = (self._idle_spares if has_many_spares or not self._idle else self._idle).popitem(
            last=False
        )
        self._spares.discard(block)
        key = self._key_of.pop(block)
        del self._block_of[key]
        self._unreported.add(key)
        return block
