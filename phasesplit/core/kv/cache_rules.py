"""Which KV blocks a sequence needs, and which cached prefixes it can start from.

A model's attention layers are divided into layer groups, as in vLLM's hybrid KV cache manager. A
sequence takes one block in each group for every 16 tokens, and all groups share one pool. A group
with a sliding window gives up the blocks that have left it. Recurrent layers have no blocks: a
sequence has one state slot for all of them.

Workers allocate by these rules, and the router predicts with them.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for

NO_BLOCK = -1
"""In a block table, a block outside the window. As a state slot, the state before any token."""

_WINDOW_ALIGNMENT_BLOCKS = 2
"""Kernels may read from a multiple of this many blocks before the start of the window."""
_WINDOW_SLACK_BLOCKS = _WINDOW_ALIGNMENT_BLOCKS + 2
"""What aligning the two ends of a window to blocks can add to it."""
_REWRITTEN_TOKENS = 8
"""A chat template may render this much of a prompt's end differently in the next turn."""
_MAX_TOKENS = 1 << 31

IsCached = Callable[[int, int], bool]
"""Takes a group and a block's index in the sequence."""


class CacheRules(NamedTuple):
    windows: tuple[int, ...] = (0,)
    """Each layer group's sliding window in tokens, or 0 for full attention. Those come first."""
    has_state: bool = False
    """The model has recurrent layers."""
    max_inflight_tokens: int = 0
    """The most tokens of one prompt that are being computed at once. They extend its window."""

    @property
    def num_groups(self) -> int:
        return len(self.windows)

    @property
    def num_full_groups(self) -> int:
        return self.windows.count(0)

    @property
    def state_group(self) -> int:
        """The group number that stands for the recurrent state, in hashes and in transfers."""
        return len(self.windows)

    @property
    def is_full_attention(self) -> bool:
        return self.windows == (0,) and not self.has_state

    def first_block(self, group: int, num_computed_tokens: int) -> int:
        """The first block of a group that a sequence still needs.

        The window is that of its last block boundary, so that a prefix hit can resume there.
        """
        if not (window := self.windows[group]):
            return 0
        boundary = num_computed_tokens - num_computed_tokens % BLOCK_TOKENS
        block = max(0, boundary + 1 - window) // BLOCK_TOKENS
        return block - block % _WINDOW_ALIGNMENT_BLOCKS

    def held_range(self, group: int, num_computed_tokens: int, tokens: int) -> range:
        """The blocks of a group that a sequence of `tokens` holds."""
        first = self.first_block(group, num_computed_tokens)
        return range(first, min(blocks_for(tokens), first + self._max_blocks(self.windows[group])))

    def blocks_needed(self, tokens: int) -> int:
        """The most blocks that a sequence holds on its way to this length."""
        blocks = blocks_for(tokens)
        if self.windows == (0,):
            return blocks  # The router asks this of every worker, for every request.
        return sum(min(blocks, self._max_blocks(window)) for window in self.windows)

    def blocks_to_decode(self, tokens: int) -> int:
        """The same for a sequence that is only decoding, whose windows hold no prefill chunks."""
        return self._replace(max_inflight_tokens=0).blocks_needed(tokens)

    def max_tokens(self, total_blocks: int) -> int:
        """The longest sequence that a pool can hold."""
        return bisect.bisect(range(1, _MAX_TOKENS), total_blocks, key=self.blocks_needed)

    def resumable_blocks(self, is_cached: IsCached, start: int, stop: int) -> int:
        """The longest prefix of `start` to `stop` blocks whose windows and state are cached.

        The caller has checked the full-attention groups, and holds what it needs before `start`.
        """
        end = stop
        while end > start:
            if self.has_state and not is_cached(self.state_group, end - 1):
                end -= 1
            elif (miss := self._last_miss_in_windows(is_cached, start, end)) is not None:
                end = miss
            else:
                break
        return end

    def _last_miss_in_windows(self, is_cached: IsCached, start: int, end: int) -> int | None:
        for group in range(self.num_full_groups, self.num_groups):
            first = max(start, self.first_block(group, end * BLOCK_TOKENS))
            for index in reversed(range(first, end)):
                if not is_cached(group, index):
                    return index
        return None

    def _max_blocks(self, window: int) -> int:
        if not window:
            return _MAX_TOKENS
        return blocks_for(window + self.max_inflight_tokens) + _WINDOW_SLACK_BLOCKS


def prompt_state_blocks(prompt_tokens: int) -> int:
    """After how many of a prompt's blocks the recurrent state is saved, for the next turn."""
    return max(0, prompt_tokens - _REWRITTEN_TOKENS) // BLOCK_TOKENS
