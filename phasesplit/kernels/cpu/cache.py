"""The CPU's paged KV cache, in a layout that attention can multiply against without copying."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray

from phasesplit.core.errors import StartupError
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.kernels.cpu.jit import Ints, Pointer, Stored, as_stored, intrinsic, kernel
from phasesplit.kernels.cpu.primitives import (
    I32,
    I64,
    LANES,
    WORDS,
    at,
    load_vector,
    pointer_to,
    prefetch,
    store_vector,
)
from phasesplit.kernels.kv_cache import ALL_HEADS, KvCache, stored_dtype

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]


@kernel
def padded(head_size: int) -> int:
    """Round a head size up to whole vectors. This is the length of a row of values."""
    return head_size + -head_size % LANES


class LayerPages(NamedTuple):
    """One layer's pages. The panel of KV head `h` in page `p` is number `h * head_stride + p`.

    Keys are stored transposed: a panel has a column for each token. Values have a row for each.
    """

    keys: Stored
    values: Stored
    kv_heads: int
    head_stride: int


class CpuCache(KvCache):
    def __init__(self, layout: KvLayout, blocks: int, state_slots: int, dtype: torch.dtype) -> None:
        super().__init__(layout, state_slots, torch.device("cpu"))
        # Each head's panels are consecutive, which attention reads fastest. But layers of different
        # shapes can share a plane only if each page is in one piece.
        shapes = {(*spec[:2], layout.pages_per_plane(spec)) for spec in layout.specs}
        by_head = shapes == {(*layout.specs[0][:2], 1)}
        if not by_head and any(spec.head_size % LANES for spec in layout.specs):
            raise StartupError(
                f"Head sizes that differ between layers must be multiples of {LANES}. "
                "Use --kernels reference."
            )
        dtype = stored_dtype(layout, dtype)
        depths = 4 // dtype.itemsize
        if uneven := [spec.head_size for spec in layout.specs if spec.head_size % depths]:
            raise StartupError(
                f"With this KV cache dtype, head sizes must be multiples of {depths}, and this "
                f"model has {uneven[0]}. Use --kernels reference."
            )
        self.page_strides = tuple(
            1 if by_head else layout.pages_per_plane(spec) * spec.kv_heads for spec in layout.specs
        )
        size = layout.specs[0].head_size
        plane_keys = blocks * BLOCK_TOKENS * layout.plane_row_values // 2
        keys = _empty((layout.planes, plane_keys), dtype)
        plane_values = plane_keys // size * padded(size)
        values = _empty((layout.planes, plane_values), dtype)
        self.pages: dict[int, LayerPages] = {}
        for layer, ((kv_heads, size, _), _, plane, page) in layout.places.items():
            self.pages[layer] = LayerPages(
                keys[plane].reshape(-1, size // depths, LANES * depths)[page * kv_heads :],
                values[plane].reshape(-1, BLOCK_TOKENS, padded(size))[page * kv_heads :],
                kv_heads,
                blocks if by_head else 1,
            )
        self._words = {
            layer: (keys.view(np.uint32), values.view(np.uint32), kv_heads, head_stride)
            for layer, (keys, values, kv_heads, head_stride) in self.pages.items()
        }

    def copy_on_host(
        self, layers: Sequence[int], slots: Ints, rows: Bytes, store: bool, heads: slice = ALL_HEADS
    ) -> None:
        """This makes no tensors, which would hold the GIL for much of a frame's time."""
        if layers[0] in self.states:
            return super().copy_on_host(layers, slots, rows, store, heads)
        for layer, part in zip(layers, rows.reshape(len(layers), -1), strict=True):
            part.flags.writeable = False  # Otherwise numba would compile the kernel for both.
            keys, values, kv_heads, head_stride = self._words[layer]
            first, end, _ = heads.indices(kv_heads)
            keys, values = keys[first * head_stride :], values[first * head_stride :]
            copy_rows(keys, values, end - first, head_stride, slots, part, store)

    def _copy_kv(
        self, layer: int, slots: torch.Tensor, rows: torch.Tensor, store: bool, heads: slice
    ) -> None:
        self.copy_on_host([layer], slots.numpy(), rows.numpy(), store, heads)


def _empty(shape: tuple[int, int], dtype: torch.dtype) -> Stored:
    memory = torch.empty(shape, dtype=dtype)
    return memory.numpy() if dtype == torch.uint8 else as_stored(memory)


@kernel
def copy_rows(
    keys: Words,
    values: Words,
    kv_heads: int,
    head_stride: int,
    slots: Ints,
    row_bytes: Bytes,
    store: bool,
) -> None:
    """Copy one layer's rows into the cache if `store` is set, and otherwise out of it."""
    rows = pointer_to(np.uint32, at(row_bytes, 0))
    words, value_words = keys.shape[1], values.shape[2]
    row_words, token = 2 * kv_heads * words, 0
    while token < len(slots):
        page, offset = divmod(slots[token], BLOCK_TOKENS)
        # A whole block is moved a vector at a time.
        is_whole = offset == 0 and words % LANES == 0 and token + BLOCK_TOKENS <= len(slots)
        for index in range(1, BLOCK_TOKENS if is_whole else 0):
            is_whole &= slots[token + index] == slots[token] + index
        for head in range(kv_heads):
            panel = head * head_stride + page
            key = at(keys, panel * words * LANES + offset)
            value = at(values, (panel * BLOCK_TOKENS + offset) * value_words)
            row_key = at(rows, token * row_words + head * words)
            row_value = at(row_key, kv_heads * words)
            if is_whole:
                _copy_block(key, value, row_key, row_value, words, row_words, store)
            elif store:
                for word in range(words):
                    key[word * LANES], value[word] = row_key[word], row_value[word]
            else:
                for word in range(words):
                    row_key[word], row_value[word] = key[word * LANES], value[word]
        token += BLOCK_TOKENS if is_whole else 1


@kernel
def _copy_block(
    key: Pointer,
    value: Pointer,
    row_key: Pointer,
    row_value: Pointer,
    words: int,
    row_words: int,
    store: bool,
) -> None:
    for word in range(0, words, LANES):
        # A prompt's blocks are mostly consecutive, so the next panel is likely to follow this one.
        for line in range(BLOCK_TOKENS):
            _prefetch(at(key, (words + word + line) * LANES))
            _prefetch(at(value, (words + word + line) * LANES))
        if store:
            transpose_tile(at(row_key, word), row_words, at(key, word * LANES), LANES)
            copy_tile(at(row_value, word), row_words, at(value, word), words)
        else:
            transpose_tile(at(key, word * LANES), LANES, at(row_key, word), row_words)
            copy_tile(at(value, word), words, at(row_value, word), row_words)


@intrinsic
def _prefetch(typing: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, _, args: prefetch(builder, args[0])


def _tile_mover(transposes: bool) -> Callable[..., Any]:
    """Make a function that moves 16 rows of 16 words: (source, its stride, target, its stride)."""

    def definition(typing: Any, source: Any, source_stride: Any, target: Any, stride: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def row(pointer: Any, row_stride: Any, index: int) -> Any:
                return builder.gep(pointer, [builder.mul(row_stride, I64(index))])

            rows = [
                load_vector(builder, row(args[0], args[1], index), I32) for index in range(LANES)
            ]
            half = LANES // 2
            # Interleaving each row of the top half with one of the bottom, four times, transposes.
            for _ in range(4 if transposes else 0):
                rows = [
                    builder.shuffle_vector(
                        top, bottom, WORDS([first + i // 2 + i % 2 * LANES for i in range(LANES)])
                    )
                    for top, bottom in zip(rows[:half], rows[half:], strict=True)
                    for first in (0, half)
                ]
            for index, vector in enumerate(rows):
                store_vector(builder, vector, row(args[2], args[3], index))

        return types.void(source, types.int64, target, types.int64), emit

    return intrinsic(definition)


copy_tile, transpose_tile = _tile_mover(transposes=False), _tile_mover(transposes=True)
