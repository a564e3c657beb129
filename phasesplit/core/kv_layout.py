"""What each layer of a model caches, and where that lies in a worker's memory.

A page is the KV of one block in one layer. The pool is a few tensors, called planes here, each with
room for one page of every block. They are vLLM's shared KV cache tensors.
 The layers of a group have different planes, and different groups use the same
planes for their own blocks. So any block can serve any group. With one kind of layer there is one
group, and a plane for each layer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.cache_rules import CacheRules

STATE_ROW_FLOATS = 256
"""A recurrent state is stored and sent as rows of this many floats, as KV is as rows of tokens."""
STATE_STRIP_COLUMNS = 32
"""A state's matrices are stored in strips this wide, which kernels update independently."""
_STATE_ROW_BYTES = 4 * STATE_ROW_FLOATS
_MAX_WASTE = 0.1
"""Groups are as few as they can be while each kind of layer leaves this share of planes unused."""


class KvSpec(NamedTuple):
    """An attention layer that stores keys and values."""

    kv_heads: int
    head_size: int
    window: int = 0

    @property
    def row_values(self) -> int:
        """The size of one row: the keys and values of one token."""
        return 2 * self.kv_heads * self.head_size


class StateSpec(NamedTuple):
    """A recurrent layer, whose state for one sequence is this many float32 values."""

    floats: int


LayerSpec = KvSpec | StateSpec | None
"""None is a layer that stores nothing, because it attends to an earlier layer's KV."""


class LayerGroup(NamedTuple):
    layers: tuple[int, ...]
    row_bytes: int
    kv_heads: int = 1
    """A recurrent state counts as one head."""


class LayerPlace(NamedTuple):
    """Where an attention layer's KV lies."""

    spec: KvSpec
    group: int
    plane: int
    page: int
    """Its index among the layers that share the plane, if its pages are smaller than others'."""


class KvLayout:
    def __init__(self, specs: Sequence[LayerSpec], value_bytes: int) -> None:
        """`specs` has an item for each layer, and `value_bytes` is the size of the KV's dtype."""
        self.num_layers = len(specs)
        kinds = sorted({each for each in specs if isinstance(each, KvSpec)}, key=_full_first)
        layers_of = {kind: [i for i, each in enumerate(specs) if each == kind] for kind in kinds}
        self.plane_row_values = math.lcm(*(kind.row_values for kind in kinds))
        """The values that a plane has for one token."""
        self.planes = _choose_planes(
            [math.ceil(len(layers_of[kind]) / self.pages_per_plane(kind)) for kind in kinds]
        )
        self.block_bytes = self.planes * BLOCK_TOKENS * self.plane_row_values * value_bytes
        self.specs: list[KvSpec] = []
        """The kind of layer in each group of attention layers."""
        self.groups: list[LayerGroup] = []
        """Those groups, and then one of all the recurrent layers, if there are any."""
        self.places: dict[int, LayerPlace] = {}
        for kind, layers in layers_of.items():
            pages = self.pages_per_plane(kind)
            for first in range(0, len(layers), self.planes * pages):
                members = tuple(layers[first : first + self.planes * pages])
                for index, layer in enumerate(members):
                    self.places[layer] = LayerPlace(kind, len(self.groups), *divmod(index, pages))
                self.specs.append(kind)
                self.groups.append(
                    LayerGroup(members, kind.row_values * value_bytes, kind.kv_heads)
                )
        states = {i: each.floats for i, each in enumerate(specs) if isinstance(each, StateSpec)}
        self.state_layers = tuple(states)
        self.state_rows = math.ceil(max(states.values(), default=0) / STATE_ROW_FLOATS)
        """The rows of one sequence's state in one layer."""
        self.state_bytes = len(states) * self.state_rows * _STATE_ROW_BYTES
        """The size of a state slot, which covers all the recurrent layers."""
        if states:
            self.groups.append(LayerGroup(self.state_layers, _STATE_ROW_BYTES))

    def pages_per_plane(self, spec: KvSpec) -> int:
        return self.plane_row_values // spec.row_values

    def rules(self, max_inflight_tokens: int = 0) -> CacheRules:
        windows = tuple(spec.window for spec in self.specs)
        return CacheRules(windows, bool(self.state_layers), max_inflight_tokens)

    def rows_to_resume(self, group: int, tokens: int) -> range:
        """A group's rows that a sequence needs in order to continue after this many tokens."""
        if group == len(self.specs):
            return range(self.state_rows)
        return range(self.rules().first_block(group, tokens) * BLOCK_TOKENS, tokens)

    def sequence_bytes(self, tokens: int) -> int:
        """The size of those rows in all layers, which is what a hand-off moves."""
        return sum(
            len(layers) * len(self.rows_to_resume(group, tokens)) * row_bytes
            for group, (layers, row_bytes, _) in enumerate(self.groups)
        )


def _full_first(spec: KvSpec) -> tuple[int, KvSpec]:
    return spec.window, spec


def _choose_planes(planes_by_kind: list[int]) -> int:
    """Choose the planes of a block. More planes mean fewer block tables, but more padding."""

    def groups(planes: int) -> int:
        return sum(math.ceil(each / planes) for each in planes_by_kind)

    def is_tight(planes: int) -> bool:
        return all(-each % planes <= each * _MAX_WASTE for each in planes_by_kind)

    return min(filter(is_tight, range(1, max(planes_by_kind) + 1)), key=groups)
