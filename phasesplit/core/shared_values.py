"""A prompt and a logit bias as a worker holds them. The jobs of one call share one of each.

Each caches what the engine derives from it, so that the work is done once and not for every choice.
Neither may be modified.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

from phasesplit.core.images import Tile
from phasesplit.core.kv.block_hashes import hash_blocks


class SharedPrompt(array):  # type: ignore[type-arg]  # Not subscriptable before Python 3.12.
    """A prompt's token ids."""

    _hashed_with: tuple[bytes, Sequence[Tile]] | None = None

    def __new__(cls, token_ids: Iterable[int]) -> Self:
        return super().__new__(cls, "i", token_ids)  # type: ignore[return-value]

    def block_hashes(self, scope: bytes, tiles: Sequence[Tile]) -> list[bytes]:
        """Return the hash of each full block, in a list that the caller may extend."""
        if self._hashed_with != (scope, tiles):
            self._block_hashes = hash_blocks(scope, self, tiles)
            self._hashed_with = (scope, tiles)
        return self._block_hashes.copy()


class SharedBias(dict[int, float]):
    """A `logit_bias`."""

    @cached_property
    def arrays(self) -> tuple[Sequence[int], Sequence[float]]:
        """The token ids as int64 and their biases as float32, which NumPy reads without a loop."""
        return array("q", self), array("f", self.values())
