"""What the paged caches of all back ends have in common. `core/kv_layout.py` has the layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from phasesplit.core.kv_layout import STATE_ROW_FLOATS, KvLayout


class KvCache(ABC):
    """The KV of attention layers and the state of recurrent ones. Free slots may hold even NaN.

    Kernels address pages, so a block table holds each block's id times its group's `page_strides`.
    A slot holds one token, and slot `s` is in page `s // BLOCK_TOKENS`.

    `copy` uses the same format on every back end: a flat uint8 tensor on the cache's device, with
    the bytes of [layers, tokens, 2 (keys, values), KV heads, head size]. For recurrent layers it is
    [layers, rows, `STATE_ROW_FLOATS`], and a slot is one of those rows.
    """

    page_strides: tuple[int, ...]

    def __init__(self, layout: KvLayout, state_slots: int, device: torch.device) -> None:
        self.layout = layout
        shape = (state_slots, layout.state_rows * STATE_ROW_FLOATS)
        self.states = {
            layer: torch.empty(shape, dtype=torch.float32, device=device)
            for layer in layout.state_layers
        }
        """By recurrent layer: [state slots, floats]. What the floats mean is up to the layer."""

    def copy(
        self, layers: Sequence[int], slots: torch.Tensor, rows: torch.Tensor, store: bool
    ) -> None:
        """Copy `rows` into the cache at `slots` if `store` is set, and otherwise out of it."""
        for layer, part in zip(layers, rows.view(len(layers), -1), strict=True):
            if layer in self.states:
                copy_slots(self.states[layer].view(-1, STATE_ROW_FLOATS), slots, part, store)
            else:
                self._copy_kv(layer, slots, part, store)

    def copy_on_host(
        self, layers: Sequence[int], slots: NDArray[np.int32], rows: NDArray[np.uint8], store: bool
    ) -> None:
        """The same with NumPy arrays, for a cache in host memory."""
        rows = np.require(rows, requirements="W")  # torch has no read-only tensors.
        self.copy(layers, torch.from_numpy(slots), torch.from_numpy(rows), store)

    @abstractmethod
    def _copy_kv(
        self, layer: int, slots: torch.Tensor, rows: torch.Tensor, store: bool
    ) -> None: ...


def copy_slots(table: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, store: bool) -> None:
    """Copy bytes into or out of a tensor whose first dimension is the slot."""
    rows = rows.view(table.dtype).view(-1, *table.shape[1:])
    if store:
        table.index_copy_(0, slots.long(), rows)
    else:
        torch.index_select(table, 0, slots, out=rows)
