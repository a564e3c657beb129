"""Records a decoder's layers once, and replays them with each step's arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from phasesplit.kernels.cpu import attention
from phasesplit.kernels.cpu.cache import CpuCache
from phasesplit.kernels.cpu.parallel.launch import Array
from phasesplit.kernels.cpu.parallel.recording import Recorder, Recording
from phasesplit.kernels.cpu.parallel.thread_pool import ThreadPool
from phasesplit.kernels.interface import Batch, LayerStack

_MIN_RECORDED_ROWS = 512
"""The default token budget of a step. A buffer's untouched pages take no memory."""


class _Backend(Protocol):
    pool: ThreadPool
    recorder: Recorder | None


class StepInputs(NamedTuple):
    """The arrays that change from step to step, which a replay patches into its launches."""

    token_ids: Array
    positions: Array
    last_visible_positions: Array
    query_starts: Array
    state_slots: Array
    attention_work: Array
    attention_merges: Array
    slots: Sequence[Array]
    block_tables: Sequence[Array]
    """This and `slots` have an array for each layer group."""

    @classmethod
    def of(cls, batch: Batch[Array]) -> "StepInputs":
        # Take fresh views: the recorder identifies inputs by `id`, and two fields may be one array.
        positions, last_visible = batch.positions[:], batch.last_visible_positions[:]
        starts, state_slots = batch.query_starts[:], batch.state_slots[:]
        plans = [
            attention.plan(starts, last_visible, np.ascontiguousarray(tables))
            for tables in batch.block_tables
        ]
        (work, merges, _), tables = plans[0], [plan[2] for plan in plans]
        ids, slots = batch.token_ids[:], [*batch.slots]
        return cls(ids, positions, last_visible, starts, state_slots, work, merges, slots, tables)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array]) -> "StepInputs":
        shared, by_group = arrays[: len(cls._fields) - 2], arrays[len(cls._fields) - 2 :]
        return cls._make([*shared, by_group[: len(by_group) // 2], by_group[len(by_group) // 2 :]])

    def arrays(self) -> list[Array]:
        return [*self[:-2], *self.slots, *self.block_tables]


class RecordedLayers:
    """Replays a recorded layer stack. It records again only for a new cache or a larger step."""

    def __init__(self, kernels: _Backend, layers: LayerStack[Array, CpuCache]) -> None:
        self._kernels, self._layers = kernels, layers
        self._cache: CpuCache | None = None

    def __call__(
        self,
        hidden: Array,
        batch: Batch[Array],
        cache: CpuCache,
        on_layer_stored: Callable[[int], None],
    ) -> Array:
        rows, inputs = len(hidden), StepInputs.of(batch).arrays()
        if cache is not self._cache or rows > len(self._input):
            max_rows = max(_MIN_RECORDED_ROWS, 1 << (rows - 1).bit_length())
            self._record((max_rows, hidden.shape[1]), batch, cache)
        self._input[:rows] = hidden
        has_prompt = batch.longest_query > 1
        self._recording.replay(self._kernels.pool, inputs, on_layer_stored, has_prompt)
        return self._output[:rows].copy()

    def _record(self, shape: tuple[int, int], batch: Batch[Array], cache: CpuCache) -> None:
        inputs = StepInputs.of(batch)
        batch = replace(batch, token_ids=inputs.token_ids)  # So that `embed` can be recorded.
        recorder = self._kernels.recorder = Recorder(inputs.arrays(), shape[0])
        try:
            hidden = recorder.empty(shape, np.float32)
            output = self._layers(hidden, batch, cache, recorder.mark_layer_stored)
        finally:
            self._kernels.recorder = None
        self._input: Array = hidden
        self._output, self._recording, self._cache = output, Recording(recorder), cache
