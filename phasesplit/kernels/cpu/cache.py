"""The CPU's paged KV cache, in a layout that attention can multiply against without copying."""

import numpy as np
import torch
from numpy.typing import NDArray

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu.jit import Ints, as_stored, kernel
from phasesplit.kernels.cpu.primitives import LANES, at
from phasesplit.kernels.interface import KvShape

Words = NDArray[np.uint32]


@kernel
def padded(head_size: int) -> int:
    """Round a head size up to whole vectors. This is the length of a row of values."""
    return head_size + -head_size % LANES


class CpuCache:
    """Keys are stored transposed: a block is one panel, with a column for each token.

    Values are stored as one row for each token.
    """

    def __init__(self, shape: KvShape, blocks: int) -> None:
        self.shape = shape
        depths = 4 // shape.dtype.itemsize
        outer = (shape.layers, shape.kv_heads, blocks)
        keys = torch.empty((*outer, shape.head_size // depths, LANES * depths), dtype=shape.dtype)
        values = torch.empty((*outer, BLOCK_TOKENS, padded(shape.head_size)), dtype=shape.dtype)
        self.keys, self.values = list(as_stored(keys)), list(as_stored(values))

    def gather(self, layers: range, slots: torch.Tensor, rows: torch.Tensor) -> None:
        self._copy(layers, slots, rows, store=False)

    def scatter(self, layers: range, slots: torch.Tensor, rows: torch.Tensor) -> None:
        self._copy(layers, slots, rows, store=True)

    def _copy(self, layers: range, slots: torch.Tensor, rows: torch.Tensor, store: bool) -> None:
        slot_ids = slots.numpy()
        words = rows.numpy().view(np.uint32).reshape(len(layers), len(slot_ids), -1)
        for layer, part in zip(layers, words, strict=True):
            keys, values = self.keys[layer].view(np.uint32), self.values[layer].view(np.uint32)
            copy_rows(keys, values, slot_ids, part, store)


@kernel
def copy_rows(keys: Words, values: Words, slots: Ints, rows: Words, store: bool) -> None:
    """Copy one layer's `rows` into the cache if `store` is set, and otherwise out of it."""
    kv_heads, blocks, words, _ = keys.shape
    value_words = values.shape[3]
    for token, slot in enumerate(slots):
        for head in range(kv_heads):
            block, offset = head * blocks + slot // BLOCK_TOKENS, slot % BLOCK_TOKENS
            key = at(keys, block * words * LANES + offset)
            value = at(values, (block * BLOCK_TOKENS + offset) * value_words)
            row_key = at(rows, (2 * token * kv_heads + head) * words)
            row_value = at(rows, ((2 * token + 1) * kv_heads + head) * words)
            if store:
                for word in range(words):
                    key[word * LANES] = row_key[word]
                for word in range(words):
                    value[word] = row_value[word]
            else:
                for word in range(words):
                    row_key[word] = key[word * LANES]
                for word in range(words):
                    row_value[word] = value[word]
