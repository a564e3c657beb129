"""The `Kernels` interface for CPUs. Activations are float32, whatever the weights' dtype."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate, NamedTuple, ParamSpec, cast

import numpy as np
import torch
from numpy.typing import DTypeLike

from phasesplit.core.activations import Activation, GatedActivation, gate_coefficients
from phasesplit.core.kv_layout import STATE_STRIP_COLUMNS, KvLayout
from phasesplit.kernels.cpu import amx, attention, delta_net, int8, linear, pointwise
from phasesplit.kernels.cpu.cache import CpuCache
from phasesplit.kernels.cpu.experts import ExpertKernels
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT
from phasesplit.kernels.cpu.packing import PackedMatrix, Packer
from phasesplit.kernels.cpu.parallel import launch
from phasesplit.kernels.cpu.parallel.launch import Argument, Array, Grid, Task
from phasesplit.kernels.cpu.parallel.recording import Recorder, Recording
from phasesplit.kernels.cpu.parallel.thread_pool import ThreadPool
from phasesplit.kernels.cpu.primitives import aligned_empty
from phasesplit.kernels.cpu.tile import TILE_COLUMNS
from phasesplit.kernels.interface import Batch, DeltaNet, Experts, LayerStack
from phasesplit.kernels.quantized_weight import Weight, dequantize

Parameters = ParamSpec("Parameters")

_MIN_RECORDED_ROWS = 512
"""The default token budget of a step. A buffer's untouched pages take no memory."""
_NO_BIAS = np.empty(0, np.float32)


class _StepInputs(NamedTuple):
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
    def of(cls, batch: Batch[Array]) -> "_StepInputs":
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
    def from_arrays(cls, arrays: Sequence[Array]) -> "_StepInputs":
        shared, by_group = arrays[: len(cls._fields) - 2], arrays[len(cls._fields) - 2 :]
        return cls._make([*shared, by_group[: len(by_group) // 2], by_group[len(by_group) // 2 :]])

    def arrays(self) -> list[Array]:
        return [*self[:-2], *self.slots, *self.block_tables]


class CpuKernels:
    """Each method runs its kernels on the thread pool or, while recording, only records them."""

    def __init__(
        self,
        dtype: torch.dtype,
        bf16_dot: bool = HAS_BF16_DOT,
        quantized: bool = False,
        use_amx: bool = True,
    ) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.pool = ThreadPool()
        self.recorder: Recorder | None = None
        self._bf16_dot = bf16_dot and dtype == torch.bfloat16
        self.quantized = quantized
        self.uses_amx = use_amx and self._bf16_dot and amx.enable()
        self._packer = Packer(dtype, quantized, amx.TILE_DEPTH if self.uses_amx else 1)

    @property
    def _experts(self) -> ExpertKernels:
        uses_amx = self.uses_amx and not self.quantized
        return ExpertKernels(self._empty, self._launch, self._product_inputs, self.gate, uses_amx)

    def use_threads(self, threads: int) -> None:
        """Set the thread count. Thread-safe. A running prefill adopts it at its next layer."""
        self.pool.threads = threads
        # torch is used only for sampling. With one thread, its sums have a fixed order.
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)

    def from_torch(self, tensor: torch.Tensor) -> Array:
        return tensor.numpy()

    def to_torch(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array)

    def pack(self, weight: Weight, bias: torch.Tensor | None) -> PackedMatrix:
        return self._packer.pack(dequantize(weight), bias)

    def pack_experts(self, weight: Weight, bias: torch.Tensor | None) -> PackedMatrix:
        return self.pack(weight, bias)

    def new_cache(self, layout: KvLayout, blocks: int, state_slots: int = 0) -> CpuCache:
        return CpuCache(layout, blocks, state_slots, self.dtype)

    def record(self, layers: LayerStack[Array, CpuCache]) -> LayerStack[Array, CpuCache]:
        return _RecordedLayers(self, layers)

    def embed(self, token_ids: Array, table: PackedMatrix) -> Array:
        unpack_rows = int8.unpack_rows if self.quantized else linear.unpack_rows
        rows = self.recorder.max_tokens if self.recorder else len(token_ids)
        out = self._empty(rows, table.inputs)
        grid, steps = Grid(token_ids, pointwise.TASK_ROWS), table.strips.shape[1]
        self._launch(unpack_rows, grid, token_ids, table.strips, steps, out, table.inputs)
        return out

    def take_rows(self, x: Array, rows: Array) -> Array:
        return x.take(rows, axis=0)

    def linear(self, x: Array, matrix: PackedMatrix) -> Array:
        x, out = self._product_inputs(x, matrix), self._empty(len(x), matrix.outputs)
        columns = -(-matrix.outputs // TILE_COLUMNS)
        self._launch(
            linear.multiply_amx if self.uses_amx and not self.quantized else linear.multiply,
            Grid(x, linear.TASK_ROWS, columns, linear.SCRATCH_FLOATS),
            x,
            x.shape[1],
            matrix.strips,
            matrix.strips.shape[1],
            _NO_BIAS if matrix.bias is None else matrix.bias,
            matrix.bias is not None,
            out,
            matrix.outputs,
        )
        return out

    def add_norm(
        self, x: Array, residual: Array | None, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        total = self._empty(*x.shape) if residual is None else residual
        grid, add = Grid(x, pointwise.TASK_ROWS), residual is not None
        self._launch(pointwise.add_norm, grid, x, total, add, weight, x.shape[1], float(eps))
        return x, total

    def add_layer_norm(
        self, x: Array, residual: Array | None, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array]:
        total = self._empty(*x.shape) if residual is None else residual
        grid, add, width = Grid(x, pointwise.TASK_ROWS), residual is not None, x.shape[1]
        self._launch(pointwise.add_layer_norm, grid, x, total, add, weight, bias, width, float(eps))
        return x, total

    def norm_slices(self, x: Array, gains: Array, eps: float) -> Array:
        grid, (slices, size) = Grid(x, pointwise.TASK_ROWS), gains.shape
        self._launch(pointwise.norm_slices, grid, x, x.shape[1], gains, slices, size, float(eps))
        return x

    def activate(self, x: Array, activation: Activation) -> Array:
        grid = Grid(x, pointwise.TASK_ROWS)
        self._launch(pointwise.activate, grid, x, x.shape[1], *activation.coefficients)
        return x

    def gate(self, gate_up: Array, activation: GatedActivation) -> Array:
        width = gate_up.shape[1] // 2
        out = self._empty(len(gate_up), width)
        grid = Grid(gate_up, pointwise.TASK_ROWS, -(-width // pointwise.GATE_TASK_COLUMNS))
        self._launch(pointwise.gate, grid, gate_up, out, width, *gate_coefficients(activation))
        return out

    def gate_columns(
        self, gates: Array, activation: Activation, x: Array, first_column: int
    ) -> Array:
        grid, (a, b) = Grid(gates, pointwise.TASK_ROWS), activation.coefficients
        width, stride = gates.shape[1], x.shape[1]
        self._launch(pointwise.gate_columns, grid, gates, width, x, stride, first_column, a, b)
        return gates

    def sigmoid_gate(self, x: Array, gates: Array) -> Array:
        grid = Grid(x, pointwise.TASK_ROWS)
        self._launch(pointwise.sigmoid_gate, grid, x, x.shape[1], gates, gates.shape[1])
        return x

    def add(self, x: Array, y: Array, scale: float) -> Array:
        self._launch(pointwise.add, Grid(x, pointwise.TASK_ROWS), x, y, x.shape[1], float(scale))
        return x

    def soft_cap(self, x: Array, cap: float) -> Array:
        grid = Grid(x, pointwise.TASK_ROWS, -(-x.shape[1] // pointwise.GATE_TASK_COLUMNS))
        self._launch(pointwise.soft_cap, grid, x, x.shape[1], float(cap))
        return x

    def route(self, logits: Array, top_k: int, renormalize: bool) -> tuple[Array, Array]:
        return self._experts.route(logits, top_k, renormalize)

    def run_experts(
        self, x: Array, weights: Array, expert_ids: Array, experts: Experts[Array, PackedMatrix]
    ) -> Array:
        return self._experts.run(x, weights, expert_ids, experts)

    def scale_queries(self, qkv: Array, width: int, scales: Array, batch: Batch[Array]) -> Array:
        grid, positions = Grid(qkv, pointwise.TASK_ROWS), self._step_inputs(batch).positions
        self._launch(pointwise.scale_queries, grid, qkv, qkv.shape[1], width, scales, positions)
        return qkv

    def rotate_and_store(
        self, qkv: Array, rope: Array, batch: Batch[Array], cache: CpuCache, layer: int
    ) -> Array:
        return self._rotate(qkv, rope, batch, cache, layer, has_kv=True)

    def rotate_queries(
        self, queries: Array, rope: Array, batch: Batch[Array], cache: CpuCache, layer: int
    ) -> Array:
        return self._rotate(queries, rope, batch, cache, layer, has_kv=False)

    def _rotate(
        self,
        qkv: Array,
        rope: Array,
        batch: Batch[Array],
        cache: CpuCache,
        layer: int,
        has_kv: bool,
    ) -> Array:
        step, size = self._step_inputs(batch), cache.layout.places[layer].spec.head_size
        keys, values, kv_heads, head_stride = cache.pages[layer]
        shape = (kv_heads, len(qkv), qkv.shape[1] // (kv_heads * size) - 2 * has_kv, size)
        queries = self._empty(*shape, dtype=np.uint16 if self._bf16_dot else np.float32)
        self._launch(
            pointwise.rotate_and_store,
            Grid(qkv, pointwise.ROTATE_TASK_ROWS, kv_heads, scratch_floats=size),
            qkv,
            qkv.shape[1],
            rope,
            rope.shape[1] // 2,
            step.positions,
            step.slots[cache.layout.places[layer].group],
            keys,
            values,
            head_stride,
            keys.shape[1],
            queries,
            *shape,
        )
        return queries

    def attend(
        self,
        queries: Array,
        batch: Batch[Array],
        cache: CpuCache,
        layer: int,
        window: int = 0,
        sinks: Array | None = None,
    ) -> Array:
        step, (kv_heads, tokens, group, size) = self._step_inputs(batch), queries.shape
        out = self._empty(tokens, kv_heads * group * size)
        if sinks is None:
            sinks = np.full(kv_heads * group, -np.inf, np.float32)
        partial_floats = attention.partial_floats(size)
        splits = self._empty(attention.MAX_SPLIT_SEGMENTS, kv_heads * group, partial_floats)
        self._launch(
            attention.attend,
            Grid(step.attention_work, 1, kv_heads, attention.scratch_floats(group, size)),
            step.attention_work,
            queries,
            cache.pages[layer].keys,
            cache.pages[layer].values,
            cache.pages[layer].head_stride,
            step.positions,
            step.last_visible_positions,
            step.block_tables[cache.layout.places[layer].group],
            window,
            sinks,
            splits,
            out,
            kv_heads,
            tokens,
            group,
            size,
            self.uses_amx and size % amx.COLUMNS == 0,
        )
        merges = step.attention_merges
        grid = Grid(merges, 1, kv_heads)
        self._launch(
            attention.merge_splits, grid, merges, sinks, splits, out, kv_heads, group, size
        )
        return out

    def convolve(
        self, x: Array, net: DeltaNet[Array], batch: Batch[Array], cache: CpuCache, layer: int
    ) -> Array:
        step, states = self._step_inputs(batch), cache.states[layer].numpy()
        taps, channels = net.conv_weight.shape
        out = self._empty(len(x), channels)
        self._launch(
            delta_net.convolve,
            Grid(step.state_slots, 1, -(-channels // delta_net.CONV_TASK_COLUMNS)),
            x,
            x.shape[1],
            net.conv_weight,
            taps,
            channels,
            step.query_starts,
            step.state_slots,
            states,
            states.shape[1],
            out,
            *net.activation.coefficients,
        )
        return out

    def delta_rule(
        self,
        qkv: Array,
        gates: Array,
        net: DeltaNet[Array],
        batch: Batch[Array],
        cache: CpuCache,
        layer: int,
    ) -> Array:
        step, states = self._step_inputs(batch), cache.states[layer].numpy()
        out = self._empty(len(qkv), net.value_heads * net.value_size)
        self._launch(
            delta_net.delta_rule,
            Grid(step.state_slots, 1, out.shape[1] // STATE_STRIP_COLUMNS),
            qkv,
            gates,
            gates.shape[1],
            net.decay_rates,
            net.step_bias,
            net.key_heads,
            net.key_size,
            net.value_heads,
            net.value_size,
            step.query_starts,
            step.state_slots,
            states,
            states.shape[1],
            net.conv_weight[1:].size,
            out,
        )
        return out

    def _product_inputs(self, x: Array, matrix: PackedMatrix) -> Array:
        """Pad rows to the matrix's depth, and convert them to bfloat16 or int8 if needed."""
        grid, width = Grid(x, pointwise.TASK_ROWS), matrix.padded_inputs
        rounds = self._bf16_dot and not self.quantized
        if rounds or width != matrix.inputs:
            converted = self._empty(len(x), width, dtype=np.uint16 if rounds else np.float32)
            self._launch(linear.convert_rows, grid, x, matrix.inputs, converted, width)
            x = converted
        if self.quantized:
            quantized = self._empty(len(x), int8.quantized_words(width), dtype=np.int32)
            self._launch(int8.quantize_rows, grid, x, width, quantized)
            x = quantized
        return x

    def _step_inputs(self, batch: Batch[Array]) -> _StepInputs:
        if self.recorder:
            return _StepInputs.from_arrays(self.recorder.inputs)
        return _StepInputs.of(batch)

    def _empty(self, *shape: int, dtype: DTypeLike = np.float32) -> Array:
        return self.recorder.empty(shape, dtype) if self.recorder else aligned_empty(shape, dtype)

    def _launch(
        self,
        function: Callable[Concatenate[Task, Parameters], None],
        grid: Grid,
        *positional: Parameters.args,
        **_: Parameters.kwargs,
    ) -> None:
        arguments = cast(tuple[Argument, ...], positional)
        if self.recorder:
            self.recorder.add(function, grid, arguments)
        else:
            self.pool.run(launch.encode(function, grid, arguments), grid.scratch_floats)


class _RecordedLayers:
    """Replays a recorded layer stack. It records again only for a new cache or a larger step."""

    def __init__(self, kernels: CpuKernels, layers: LayerStack[Array, CpuCache]) -> None:
        self._kernels, self._layers = kernels, layers
        self._cache: CpuCache | None = None

    def __call__(
        self,
        hidden: Array,
        batch: Batch[Array],
        cache: CpuCache,
        on_layer_stored: Callable[[int], None],
    ) -> Array:
        rows, inputs = len(hidden), _StepInputs.of(batch).arrays()
        if cache is not self._cache or rows > len(self._input):
            max_rows = max(_MIN_RECORDED_ROWS, 1 << (rows - 1).bit_length())
            self._record((max_rows, hidden.shape[1]), batch, cache)
        self._input[:rows] = hidden
        has_prompt = batch.longest_query > 1
        self._recording.replay(self._kernels.pool, inputs, on_layer_stored, has_prompt)
        return self._output[:rows].copy()

    def _record(self, shape: tuple[int, int], batch: Batch[Array], cache: CpuCache) -> None:
        inputs = _StepInputs.of(batch)
        batch = replace(batch, token_ids=inputs.token_ids)  # So that `embed` can be recorded.
        recorder = self._kernels.recorder = Recorder(inputs.arrays(), shape[0])
        try:
            hidden = recorder.empty(shape, np.float32)
            output = self._layers(hidden, batch, cache, recorder.mark_layer_stored)
        finally:
            self._kernels.recorder = None
        self._input: Array = hidden
        self._output, self._recording, self._cache = output, Recording(recorder), cache
