"""The `Kernels` interface for GPUs. It inherits unquantized GEMMs and a few other operations."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from phasesplit.core.activations import Activation, GatedActivation, gate_coefficients
from phasesplit.core.kv.kv_layout import STATE_STRIP_COLUMNS, KvSpec
from phasesplit.kernels.cuda import attention, delta_net, pointwise, quantized_matrix
from phasesplit.kernels.cuda.experts import CudaMatrix, route, run_experts
from phasesplit.kernels.cuda.quantized_linear import QuantizedLinear, embed
from phasesplit.kernels.cuda.quantized_matrix import QuantizedMatrix
from phasesplit.kernels.interface import Batch, DeltaNet, Experts
from phasesplit.kernels.quantized_weight import QuantizedWeight, Weight, dequantize
from phasesplit.kernels.reference import TorchCache, TorchKernels, TorchMatrix

MAX_HEAD_SIZE = 512
_MAX_SEQUENCES = 256
_MAX_KV_HEADS = 256
# Decode attention splits long contexts until it has about this many programs to keep memory busy.
_DECODE_PROGRAMS_PER_SM = 4
_MIN_DOT_SIZE = 16


@dataclass(frozen=True)
class Gpu:
    """The GPU properties that tile sizes depend on. The defaults are those of an H100."""

    multiprocessors: int = 132
    shared_memory_bytes: int = 227 << 10
    capability: int = 90


class CudaKernels(TorchKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu) -> None:
        super().__init__(device, dtype)
        self._gpu = gpu
        # Counters for kernels whose last split merges the others. They are zero between launches.
        self._finished_splits = torch.zeros(
            _MAX_SEQUENCES * _MAX_KV_HEADS, dtype=torch.int32, device=device
        )
        self._quantized_linear = QuantizedLinear(
            gpu.multiprocessors, gpu.capability, self._finished_splits
        )

    def pack(self, weight: Weight, bias: Tensor | None) -> CudaMatrix:
        matrix = self.pack_experts(weight, bias)
        if isinstance(matrix, QuantizedMatrix) and not triton.knobs.runtime.interpret:
            self._quantized_linear.warm_up(matrix, self.dtype)
        return matrix

    def pack_experts(self, weight: Weight, bias: Tensor | None) -> CudaMatrix:
        # A tensor-parallel rank's part of a small matrix may be empty.
        if isinstance(weight, QuantizedWeight) and weight.codes.numel():
            return quantized_matrix.pack(
                weight, bias, self.device, self.dtype, self._gpu.capability
            )
        return TorchMatrix.copy_of(dequantize(weight), bias, self.device, self.dtype)

    def embed(self, token_ids: Tensor, table: CudaMatrix) -> Tensor:
        if isinstance(table, QuantizedMatrix):
            return embed(token_ids, table, self.dtype)
        return table.weight.index_select(0, token_ids)

    def linear(self, x: Tensor, matrix: CudaMatrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return self._quantized_linear(x, matrix)
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            residual = torch.zeros_like(x)
        tokens, width = x.shape
        block = next_power_of_2(width)
        warps = _norm_warps(block)
        pointwise.add_norm[(tokens,)](x, residual, weight, eps, width, block, num_warps=warps)
        return x, residual

    def norm_slices(self, x: Tensor, gains: Tensor, eps: float) -> Tensor:
        (tokens, width), (slices, size) = x.shape, gains.shape
        block = next_power_of_2(size)
        warps = _norm_warps(block)
        pointwise.norm_slices[tokens, slices](x, gains, eps, width, size, block, num_warps=warps)
        return x

    def gate(self, gate_up: Tensor, activation: GatedActivation) -> Tensor:
        tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
        out, coefficients = gate_up.new_empty(tokens, width), gate_coefficients(activation)
        pointwise.gate[tokens, cdiv(width, block)](gate_up, out, width, block, *coefficients)
        return out

    def gate_columns(
        self, gates: Tensor, activation: Activation, x: Tensor, first_column: int
    ) -> Tensor:
        (tokens, width), block = gates.shape, 1024
        launch = pointwise.gate_columns[tokens, cdiv(width, block)]
        launch(gates, x, first_column, width, x.shape[1], block, *activation.coefficients)
        return gates

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        (tokens, width), block = x.shape, 1024
        pointwise.sigmoid_gate[tokens, cdiv(width, block)](x, gates, width, gates.shape[1], block)
        return x

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        (tokens, width), block = x.shape, 1024
        pointwise.add[tokens, cdiv(width, block)](x, y, float(scale), width, block)
        return x

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        return route(logits, top_k, renormalize)

    def run_experts(
        self, x: Tensor, weights: Tensor, expert_ids: Tensor, experts: Experts[Tensor, CudaMatrix]
    ) -> Tensor:
        return run_experts(x, weights, expert_ids, experts, self.gate)

    def scale_queries(
        self, qkv: Tensor, width: int, scales: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        (tokens, stride), block = qkv.shape, 1024
        launch = pointwise.scale_queries[tokens, cdiv(width, block)]
        launch(qkv, scales, batch.positions, stride, width, block)
        return qkv

    def rotate_and_store(
        self, qkv: Tensor, rope: Tensor, batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        kv_heads = cache.layout.places[layer].spec.kv_heads
        return _rotate(qkv, rope, batch, cache, layer, kv_heads)

    def rotate_queries(
        self, queries: Tensor, rope: Tensor, batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        return _rotate(queries, rope, batch, cache, layer, kv_heads=0)

    def attend(
        self,
        queries: Tensor,
        batch: Batch[Tensor],
        cache: TorchCache,
        layer: int,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape, group, *_ = cache.layout.places[layer]
        tables = batch.block_tables[group]
        head_bytes = _padded(shape.head_size) * self.dtype.itemsize
        heads = queries.shape[1] // shape.head_size
        out = queries.new_empty(len(queries), heads * shape.head_size)
        sizes = {
            "ROW_HEADS": queries.stride(0) // shape.head_size,
            "HEADS": heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_DIM": shape.head_size,
            "WINDOW": window,
            "BLOCK_DIM": _padded(shape.head_size),
            "BLOCK_SEQUENCES": _MAX_SEQUENCES,
        }
        if batch.decoding_sequences:
            tiles = _decode_tiles(shape, heads, head_bytes)
            self._decode(queries, batch, tables, cache.rows[layer], sinks, out, sizes | tiles)
        if prompts := len(batch.context_lengths) - batch.decoding_sequences:
            tiles = self._prefill_tiles(head_bytes)
            # Each prompt may end in a tile that is not full.
            attention.prefill[heads, len(queries) // tiles["BLOCK_ROWS"] + prompts](
                queries,
                cache.rows[layer],
                sinks,
                out,
                batch.query_starts,
                batch.last_visible_positions,
                batch.context_lengths,
                tables,
                tables.stride(0),
                batch.decoding_sequences,
                prompts,
                **sizes,
                **tiles,
            )
        return out

    def convolve(
        self, x: Tensor, net: DeltaNet[Tensor], batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        (taps, channels), states, block = net.conv_weight.shape, cache.states[layer], 128
        out, (linear, cubic) = x.new_empty(len(x), channels), net.activation.coefficients
        delta_net.convolve[cdiv(channels, block), len(batch.state_slots)](
            x,
            net.conv_weight,
            batch.query_starts,
            batch.state_slots,
            states,
            out,
            X_STRIDE=x.shape[1],
            STATE_STRIDE=states.shape[1],
            TAPS=taps,
            CHANNELS=channels,
            LINEAR=linear,
            CUBIC=cubic,
            BLOCK_ROWS=16,
            BLOCK_CHANNELS=block,
        )
        return out

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        net: DeltaNet[Tensor],
        batch: Batch[Tensor],
        cache: TorchCache,
        layer: int,
    ) -> Tensor:
        width, states = net.value_heads * net.value_size, cache.states[layer]
        out = qkv.new_empty(len(qkv), width)
        delta_net.delta_rule[width // STATE_STRIP_COLUMNS, len(batch.state_slots)](
            qkv,
            gates,
            net.decay_rates,
            net.step_bias,
            batch.query_starts,
            batch.state_slots,
            states,
            out,
            GATES_STRIDE=gates.shape[1],
            STATE_STRIDE=states.shape[1],
            HISTORY_FLOATS=net.conv_weight.numel() - net.conv_weight.shape[1],
            KEY_HEADS=net.key_heads,
            KEY_DIM=net.key_size,
            VALUE_HEADS=net.value_heads,
            VALUE_DIM=net.value_size,
            BLOCK_KEY_DIM=next_power_of_2(net.key_size),
        )
        return out

    def _decode(
        self,
        qkv: Tensor,
        batch: Batch[Tensor],
        tables: Tensor,
        rows: Tensor,
        sinks: Tensor | None,
        out: Tensor,
        sizes: dict[str, int],
    ) -> None:
        sequences, heads, kv_heads = batch.decoding_sequences, sizes["HEADS"], sizes["KV_HEADS"]
        programs = sequences + cdiv(_DECODE_PROGRAMS_PER_SM * self._gpu.multiprocessors, kv_heads)
        attention.decode[kv_heads, programs](
            qkv,
            rows,
            sinks,
            out,
            out.new_empty(programs, heads, sizes["HEAD_DIM"], dtype=torch.float32),
            out.new_empty(programs, heads, dtype=torch.float32),
            self._finished_splits,
            batch.query_starts,
            batch.context_lengths,
            tables,
            tables.stride(0),
            sequences,
            **sizes,
        )

    def _prefill_tiles(self, head_bytes: int) -> dict[str, int]:
        narrow = head_bytes <= 256 and self.dtype != torch.float32
        has_large_smem = self._gpu.shared_memory_bytes >= 160 << 10
        rows = 128 if narrow else 64 if head_bytes <= 512 else 32 if head_bytes <= 1024 else 16
        return {
            "BLOCK_ROWS": rows,
            "BLOCK_KEYS": _block_keys(head_bytes),
            # On Hopper, four warps multiply 64 rows together, and another four would repeat that.
            "num_warps": 4 if rows == 64 and self._gpu.capability == 90 else 8,
            # Block table loads use half of the pipeline stages, so 5 stages load two tiles ahead.
            "num_stages": 5 if has_large_smem else 3,
        }


def _rotate(
    qkv: Tensor, rope: Tensor, batch: Batch[Tensor], cache: TorchCache, layer: int, kv_heads: int
) -> Tensor:
    """Return the queries, as a view of `qkv`."""
    (_, head_size, _), group, *_ = cache.layout.places[layer]
    all_heads, pairs = qkv.shape[1] // head_size, head_size // 2
    heads, block_heads = all_heads - 2 * kv_heads, 16 if head_size <= 256 else 8
    pointwise.rotate_and_store[len(qkv), cdiv(all_heads, block_heads)](
        qkv,
        rope,
        batch.positions,
        batch.slots[group],
        cache.rows[layer],
        HEADS=heads,
        KV_HEADS=kv_heads,
        PAIRS=pairs,
        ROTATED_PAIRS=rope.shape[1] // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=next_power_of_2(pairs),
    )
    return qkv[:, : heads * head_size]


def _norm_warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


def _decode_tiles(shape: KvSpec, heads: int, head_bytes: int) -> dict[str, int]:
    return {
        "BLOCK_ROWS": _padded(heads // shape.kv_heads),
        "BLOCK_GROUP": next_power_of_2(heads // shape.kv_heads),
        "MIN_SPLIT_TOKENS": 128,
        "BLOCK_KEYS": _block_keys(head_bytes),
        "num_warps": 4 if shape.head_size <= 256 else 8,
        "num_stages": 3,
    }


def _block_keys(head_bytes: int) -> int:
    """The keys per tile: as many as fit in 16 KiB, from 16 to 64."""
    return max(min(64, (16 << 10) // head_bytes), _MIN_DOT_SIZE)


def _padded(size: int) -> int:
    return max(int(next_power_of_2(size)), _MIN_DOT_SIZE)
