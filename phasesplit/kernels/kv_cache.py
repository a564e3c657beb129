"""What the paged caches of all back ends have in common. `core/kv/kv_layout.py` has the layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from phasesplit.core.kv.kv_layout import KvLayout, StateSpec

ALL_HEADS = slice(None)


class KvCache(ABC):
    """The KV of attention layers and the state of recurrent ones. Free slots may hold even NaN.

    Kernels address pages, so a block table holds each block's id times its group's `page_strides`.
    A slot holds one token, and slot `s` is in page `s // BLOCK_TOKENS`.

    If the layout's values take one byte, they are FP8 (E4M3) with no scale. They are rounded once,
    as they are stored, and attention reads only the cache. So it does not matter where a token's KV
    was computed. Recurrent state is always float32.

    `copy` uses the same format on every back end: a flat uint8 tensor on the cache's device, with
    the bytes of [layers, tokens, 2 (keys, values), KV heads, head size]. For recurrent layers it is
    [layers, rows, heads, `StateSpec.piece_floats`], and a slot is one of those rows. `heads` limits
    a copy to some of this cache's heads, which are numbered from 0.
    """

    page_strides: tuple[int, ...]

    def __init__(self, layout: KvLayout, state_slots: int, device: torch.device) -> None:
        self.layout = layout
        shape = (state_slots, layout.state_floats)
        self.states = {
            layer: torch.empty(shape, dtype=torch.float32, device=device)
            for layer in layout.state_layers
        }
        """By recurrent layer: [state slots, floats]. What the floats mean is up to the layer."""
        if layout.state_layers:
            self._state_pieces = _piece_indexes(layout.state_spec).to(device)

    def copy(
        self,
        layers: Sequence[int],
        slots: torch.Tensor,
        rows: torch.Tensor,
        store: bool,
        heads: slice = ALL_HEADS,
    ) -> None:
        """Copy `rows` into the cache at `slots` if `store` is set, and otherwise out of it."""
        parts = zip(layers, rows.view(len(layers), -1), strict=True)
        if layers[0] not in self.states:
            for layer, part in parts:
                self._copy_kv(layer, slots, part, store, heads)
            return
        state_rows, pieces = self.layout.state_rows, self._state_pieces
        first_pieces = slots // state_rows * pieces.numel()
        indexes = (first_pieces[:, None] + pieces[slots % state_rows, heads]).flatten()
        for layer, part in parts:
            table = self.states[layer].view(-1, self.layout.state_spec.piece_floats)
            copy_slots(table, indexes, part, store)

    def copy_on_host(
        self,
        layers: Sequence[int],
        slots: NDArray[np.int32],
        rows: NDArray[np.uint8],
        store: bool,
        heads: slice = ALL_HEADS,
    ) -> None:
        """The same with NumPy arrays, for a cache in host memory."""
        rows = np.require(rows, requirements="W")  # torch has no read-only tensors.
        self.copy(layers, torch.from_numpy(slots), torch.from_numpy(rows), store, heads)

    @abstractmethod
    def _copy_kv(
        self, layer: int, slots: torch.Tensor, rows: torch.Tensor, store: bool, heads: slice
    ) -> None: ...


def stored_dtype(layout: KvLayout, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the KV pool's tensors, for a model in `dtype`. FP8 is kept as bytes."""
    return torch.uint8 if layout.value_bytes == 1 else dtype


def copy_slots(table: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, store: bool) -> None:
    """Copy bytes into or out of a tensor whose first dimension is the slot."""
    rows = rows.view(table.dtype).view(-1, *table.shape[1:])
    if store:
        table.index_copy_(0, slots.long(), rows)
    elif table.is_contiguous():
        torch.index_select(table, 0, slots, out=rows)
    else:  # `index_select` would first copy the whole table.
        rows.copy_(table[slots])


def _piece_indexes(spec: StateSpec) -> torch.Tensor:
    """Return [rows, heads]: where each head's piece of each row lies in one state."""
    counts = [size // spec.piece_floats for size in spec.section_sizes]
    sections = torch.arange(spec.heads * sum(counts)).split([spec.heads * n for n in counts])
    return torch.cat([each.view(spec.heads, -1).T for each in sections])
