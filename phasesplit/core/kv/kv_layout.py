"""What each layer of a model caches, and where that lies in a worker's memory.

A page is the KV of one block in one layer. The pool is a few tensors, called planes here, each with
room for one page of every block. They are vLLM's shared KV cache tensors. The layers of a group
have different planes, and different groups use the same planes for their own blocks. So any block
can serve any group. With one kind of layer there is one group, and a plane for each layer.

A tensor-parallel rank stores only its own heads. The groups are the same at every degree, so all
ranks share one block table, and workers of any degree can exchange KV.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.sharding import Shard, split_kv_heads

STATE_STRIP_COLUMNS = 32
"""A state's matrices are stored in strips this wide, which kernels update independently."""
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
    """A recurrent layer. One sequence's state is a series of float32 sections, each [heads, size].

    It is sent as rows, as KV is. A row has `piece_floats` values of each head.
    """

    heads: int
    section_sizes: tuple[int, ...]

    @property
    def piece_floats(self) -> int:
        return math.gcd(*self.section_sizes)


LayerSpec = KvSpec | StateSpec | None
"""None is a layer that stores nothing, because it attends to an earlier layer's KV."""


class LayerGroup(NamedTuple):
    layers: tuple[int, ...]
    head_bytes: int
    """The size of one head's part of a row."""
    kv_heads: int = 1
    """The heads of the whole model."""
    own_heads: range = range(1)
    """The heads that this rank holds."""

    @property
    def row_bytes(self) -> int:
        """The size of a row on this rank."""
        return len(self.own_heads) * self.head_bytes


class LayerPlace(NamedTuple):
    """Where an attention layer's KV lies."""

    spec: KvSpec
    group: int
    plane: int
    page: int
    """Its index among the layers that share the plane, if its pages are smaller than others'."""


class KvLayout:
    def __init__(
        self, specs: Sequence[LayerSpec], value_bytes: int, shard: Shard | None = None
    ) -> None:
        """`specs` has an item for each layer of the whole model, and `value_bytes` is the size of
        the KV's dtype. The attributes describe one rank's memory."""
        self.num_layers, self.value_bytes = len(specs), value_bytes
        self.shard = shard or Shard()
        kinds = sorted({each for each in specs if isinstance(each, KvSpec)}, key=_full_first)
        layers_of = {kind: [i for i, each in enumerate(specs) if each == kind] for kind in kinds}
        whole_row_values = math.lcm(*(kind.row_values for kind in kinds))
        pages_of = {kind: whole_row_values // kind.row_values for kind in kinds}
        self.planes = _choose_planes([math.ceil(len(layers_of[k]) / pages_of[k]) for k in kinds])
        own = {kind: kind._replace(kv_heads=len(self._own_heads(kind.kv_heads))) for kind in kinds}
        needed = max(pages_of[kind] * own[kind].row_values for kind in kinds)
        unit = math.lcm(*(each.row_values for each in own.values()))
        self.plane_row_values = math.ceil(needed / unit) * unit
        """The values that a plane has for one token."""
        self.block_bytes = self.planes * BLOCK_TOKENS * self.plane_row_values * value_bytes
        self.specs: list[KvSpec] = []
        """The kind of layer in each group of attention layers, with this rank's number of heads."""
        self.groups: list[LayerGroup] = []
        """Those groups, and then one of all the recurrent layers, if there are any."""
        self.places: dict[int, LayerPlace] = {}
        for kind, layers in layers_of.items():
            pages = pages_of[kind]
            for first in range(0, len(layers), self.planes * pages):
                members = tuple(layers[first : first + self.planes * pages])
                for index, layer in enumerate(members):
                    plane, page = divmod(index, pages)
                    self.places[layer] = LayerPlace(own[kind], len(self.groups), plane, page)
                self.specs.append(own[kind])
                self._add_group(members, 2 * kind.head_size * value_bytes, kind.kv_heads)
        states = {i: each for i, each in enumerate(specs) if isinstance(each, StateSpec)}
        self.state_layers = tuple(states)
        self.state_spec = StateSpec(0, ())
        """Every recurrent layer's, with this rank's number of heads."""
        self.state_rows = 0
        """The rows of one sequence's state in one layer."""
        if states:
            [state] = set(states.values())
            self.state_spec = state._replace(heads=len(self._own_heads(state.heads)))
            self.state_rows = sum(state.section_sizes) // state.piece_floats
            self._add_group(self.state_layers, 4 * state.piece_floats, state.heads)
        self.state_floats = self.state_spec.heads * sum(self.state_spec.section_sizes)
        """The size of one sequence's state in one layer."""
        self.state_bytes = 4 * len(states) * self.state_floats
        """The size of a state slot, which covers all the recurrent layers."""

    def _own_heads(self, heads: int) -> range:
        return split_kv_heads(heads, self.shard.degree)[self.shard.rank]

    def _add_group(self, layers: tuple[int, ...], head_bytes: int, heads: int) -> None:
        self.groups.append(LayerGroup(layers, head_bytes, heads, self._own_heads(heads)))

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


def _full_first(spec: KvSpec) -> tuple[int, KvSpec]:
    return spec.window, spec


def _choose_planes(planes_by_kind: list[int]) -> int:
    """Choose the planes of a block. More planes mean fewer block tables, but more padding."""

    def groups(planes: int) -> int:
        return sum(math.ceil(each / planes) for each in planes_by_kind)

    def is_tight(planes: int) -> bool:
        return all(-each % planes <= each * _MAX_WASTE for each in planes_by_kind)

    return min(filter(is_tight, range(1, max(planes_by_kind) + 1)), key=groups)
