"""The `Kernels` interface for CPUs. Activations are float32, whatever the weights' dtype."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, cast

import numpy as np
import torch
from numpy.typing import DTypeLike

from phasesplit.core.activations import Activation, GatedActivation, gate_coefficients
from phasesplit.core.kv.kv_layout import STATE_STRIP_COLUMNS, KvLayout
from phasesplit.core.sharding import Shard
from phasesplit.kernels.cpu import amx, attention, delta_net, pointwise
from phasesplit.kernels.cpu.cache import CpuCache
from phasesplit.kernels.cpu.experts import ExpertKernels
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT
from phasesplit.kernels.cpu.parallel import launch
from phasesplit.kernels.cpu.parallel.collectives import SharedMemoryCollectives
from phasesplit.kernels.cpu.parallel.launch import Argument, Array, Grid, Task
from phasesplit.kernels.cpu.parallel.recording import Recorder
from phasesplit.kernels.cpu.parallel.thread_pool import ThreadPool
from phasesplit.kernels.cpu.primitives import aligned_empty
from phasesplit.kernels.cpu.products.launcher import ProductKernels
from phasesplit.kernels.cpu.products.packing import PackedMatrix, Packer
from phasesplit.kernels.cpu.recorded_layers import RecordedLayers, StepInputs
from phasesplit.kernels.interface import Batch, DeltaNet, Experts, LayerStack
from phasesplit.kernels.quantized_weight import Weight

Parameters = ParamSpec("Parameters")


class CpuKernels:
    """Each method runs its kernels on the thread pool or, while recording, only records them."""

    def __init__(
        self, dtype: torch.dtype, bf16_dot: bool = HAS_BF16_DOT, use_amx: bool = True
    ) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.pool = ThreadPool()
        self.recorder: Recorder | None = None
        self._bf16_dot = bf16_dot and dtype == torch.bfloat16
        self.uses_amx = use_amx and self._bf16_dot and amx.enable()
        self._packer = Packer(dtype, amx.TILE_DEPTH if self.uses_amx else 1)

    @property
    def _products(self) -> ProductKernels:
        return ProductKernels(self.empty, self.launch, self._bf16_dot, self.uses_amx)

    @property
    def _experts(self) -> ExpertKernels:
        return ExpertKernels(self._products, self.gate)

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
        return self._packer.pack(weight, bias)

    def pack_experts(self, weight: Weight, bias: torch.Tensor | None) -> PackedMatrix:
        return self.pack(weight, bias)

    def new_cache(self, layout: KvLayout, blocks: int, state_slots: int = 0) -> CpuCache:
        return CpuCache(layout, blocks, state_slots, self.dtype)

    def new_collectives(self, shard: Shard, shared_memory: int) -> SharedMemoryCollectives:
        return SharedMemoryCollectives(shard, shared_memory, self.empty, self.launch)

    def record(self, layers: LayerStack[Array, CpuCache]) -> LayerStack[Array, CpuCache]:
        return RecordedLayers(self, layers)

    def embed(self, token_ids: Array, table: PackedMatrix) -> Array:
        max_tokens = self.recorder.max_tokens if self.recorder else len(token_ids)
        return self._products.embed(token_ids, table, max_tokens)

    def take_rows(self, x: Array, rows: Array) -> Array:
        return x.take(rows, axis=0)

    def linear(self, x: Array, matrix: PackedMatrix) -> Array:
        return self._products.linear(x, matrix)

    def add_norm(
        self, x: Array, residual: Array | None, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        total = self.empty(*x.shape) if residual is None else residual
        grid, add = Grid(x, pointwise.TASK_ROWS), residual is not None
        self.launch(pointwise.add_norm, grid, x, total, add, weight, x.shape[1], float(eps))
        return x, total

    def add_layer_norm(
        self, x: Array, residual: Array | None, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array]:
        total = self.empty(*x.shape) if residual is None else residual
        grid, add, width = Grid(x, pointwise.TASK_ROWS), residual is not None, x.shape[1]
        self.launch(pointwise.add_layer_norm, grid, x, total, add, weight, bias, width, float(eps))
        return x, total

    def norm_slices(self, x: Array, gains: Array, eps: float) -> Array:
        grid, (slices, size) = Grid(x, pointwise.TASK_ROWS), gains.shape
        self.launch(pointwise.norm_slices, grid, x, x.shape[1], gains, slices, size, float(eps))
        return x

    def activate(self, x: Array, activation: Activation) -> Array:
        grid = Grid(x, pointwise.TASK_ROWS)
        self.launch(pointwise.activate, grid, x, x.shape[1], *activation.coefficients)
        return x

    def gate(self, gate_up: Array, activation: GatedActivation) -> Array:
        width = gate_up.shape[1] // 2
        out = self.empty(len(gate_up), width)
        grid = Grid(gate_up, pointwise.TASK_ROWS, -(-width // pointwise.GATE_TASK_COLUMNS))
        self.launch(pointwise.gate, grid, gate_up, out, width, *gate_coefficients(activation))
        return out

    def gate_columns(
        self, gates: Array, activation: Activation, x: Array, first_column: int
    ) -> Array:
        grid, (a, b) = Grid(gates, pointwise.TASK_ROWS), activation.coefficients
        width, stride = gates.shape[1], x.shape[1]
        self.launch(pointwise.gate_columns, grid, gates, width, x, stride, first_column, a, b)
        return gates

    def sigmoid_gate(self, x: Array, gates: Array) -> Array:
        grid = Grid(x, pointwise.TASK_ROWS)
        self.launch(pointwise.sigmoid_gate, grid, x, x.shape[1], gates, gates.shape[1])
        return x

    def add(self, x: Array, y: Array, scale: float) -> Array:
        self.launch(pointwise.add, Grid(x, pointwise.TASK_ROWS), x, y, x.shape[1], float(scale))
        return x

    def soft_cap(self, x: Array, cap: float) -> Array:
        grid = Grid(x, pointwise.TASK_ROWS, -(-x.shape[1] // pointwise.GATE_TASK_COLUMNS))
        self.launch(pointwise.soft_cap, grid, x, x.shape[1], float(cap))
        return x

    def route(self, logits: Array, top_k: int, renormalize: bool) -> tuple[Array, Array]:
        return self._experts.route(logits, top_k, renormalize)

    def run_experts(
        self, x: Array, weights: Array, expert_ids: Array, experts: Experts[Array, PackedMatrix]
    ) -> Array:
        return self._experts.run(x, weights, expert_ids, experts)

    def scale_queries(self, qkv: Array, width: int, scales: Array, batch: Batch[Array]) -> Array:
        grid, positions = Grid(qkv, pointwise.TASK_ROWS), self._step_inputs(batch).positions
        self.launch(pointwise.scale_queries, grid, qkv, qkv.shape[1], width, scales, positions)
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
        queries = self.empty(*shape, dtype=np.uint16 if self._bf16_dot else np.float32)
        self.launch(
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
        out = self.empty(tokens, kv_heads * group * size)
        if sinks is None:
            sinks = np.full(kv_heads * group, -np.inf, np.float32)
        partial_floats = attention.partial_floats(size)
        splits = self.empty(attention.MAX_SPLIT_SEGMENTS, kv_heads * group, partial_floats)
        self.launch(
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
        self.launch(attention.merge_splits, grid, merges, sinks, splits, out, kv_heads, group, size)
        return out

    def convolve(
        self, x: Array, net: DeltaNet[Array], batch: Batch[Array], cache: CpuCache, layer: int
    ) -> Array:
        step, states = self._step_inputs(batch), cache.states[layer].numpy()
        taps, channels = net.conv_weight.shape
        out = self.empty(len(x), channels)
        self.launch(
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
        out = self.empty(len(qkv), net.value_heads * net.value_size)
        self.launch(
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

    def _step_inputs(self, batch: Batch[Array]) -> StepInputs:
        if self.recorder:
            return StepInputs.from_arrays(self.recorder.inputs)
        return StepInputs.of(batch)

    def empty(self, *shape: int, dtype: DTypeLike = np.float32) -> Array:
        return self.recorder.empty(shape, dtype) if self.recorder else aligned_empty(shape, dtype)

    def launch(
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
