"""The `Kernels` interface for GPUs. GEMMs and lookups are inherited from the torch back end."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from phasesplit.core.activations import GatedActivation, gate_coefficients
from phasesplit.kernels.cuda import attention, pointwise
from phasesplit.kernels.cuda.experts import route, run_experts
from phasesplit.kernels.interface import Batch, Experts, KvShape
from phasesplit.kernels.reference import ReferenceKernels, TorchCache, TorchMatrix

MAX_HEAD_SIZE = 256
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


class CudaKernels(ReferenceKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu) -> None:
        super().__init__(device, dtype)
        self._gpu = gpu
        self._finished_splits = torch.zeros(
            _MAX_SEQUENCES * _MAX_KV_HEADS, dtype=torch.int32, device=device
        )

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

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        return route(logits, top_k, renormalize)

    def run_experts(
        self, x: Tensor, weights: Tensor, expert_ids: Tensor, experts: Experts[TorchMatrix]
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
        kv_heads, pairs, block_heads = cache.shape.kv_heads, cache.shape.head_size // 2, 16
        all_heads = qkv.shape[1] // cache.shape.head_size
        pointwise.rotate_and_store[len(qkv), cdiv(all_heads, block_heads)](
            qkv,
            rope,
            batch.positions,
            batch.slots,
            cache.rows[layer],
            HEADS=all_heads - 2 * kv_heads,
            KV_HEADS=kv_heads,
            PAIRS=pairs,
            BLOCK_HEADS=block_heads,
            BLOCK_PAIRS=next_power_of_2(pairs),
        )
        return qkv

    def attend(
        self,
        queries: Tensor,
        batch: Batch[Tensor],
        cache: TorchCache,
        layer: int,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape = cache.shape
        heads = queries.shape[1] // shape.head_size - 2 * shape.kv_heads
        out = queries.new_empty(len(queries), heads * shape.head_size)
        sizes = {
            "HEADS": heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_DIM": shape.head_size,
            "WINDOW": window,
            "BLOCK_DIM": _padded(shape.head_size),
            "BLOCK_SEQUENCES": _MAX_SEQUENCES,
        }
        if batch.decoding_sequences:
            self._decode(
                queries, batch, cache.rows[layer], sinks, out, sizes | _decode_tiles(shape, heads)
            )
        if prompts := len(batch.context_lengths) - batch.decoding_sequences:
            tiles = self._prefill_tiles(shape)
            # Each prompt may end in a tile that is not full.
            attention.prefill[heads, len(queries) // tiles["BLOCK_ROWS"] + prompts](
                queries,
                cache.rows[layer],
                sinks,
                out,
                batch.query_starts,
                batch.last_visible_positions,
                batch.context_lengths,
                batch.block_tables,
                batch.block_tables.stride(0),
                batch.decoding_sequences,
                prompts,
                **sizes,
                **tiles,
            )
        return out

    def _decode(
        self,
        qkv: Tensor,
        batch: Batch[Tensor],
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
            batch.block_tables,
            batch.block_tables.stride(0),
            sequences,
            **sizes,
        )

    def _prefill_tiles(self, shape: KvShape) -> dict[str, int]:
        narrow = _head_bytes(shape) <= 256 and shape.dtype != torch.float32
        has_large_smem = self._gpu.shared_memory_bytes >= 160 << 10
        rows = 128 if narrow else 64 if _head_bytes(shape) <= 512 else 32
        return {
            "BLOCK_ROWS": rows,
            "BLOCK_KEYS": _block_keys(shape),
            # On Hopper, four warps multiply 64 rows together, and another four would repeat that.
            "num_warps": 4 if rows == 64 and self._gpu.capability == 90 else 8,
            # Block table loads use half of the pipeline stages, so 5 stages load two tiles ahead.
            "num_stages": 5 if has_large_smem else 3,
        }


def _norm_warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


def _decode_tiles(shape: KvShape, heads: int) -> dict[str, int]:
    return {
        "BLOCK_ROWS": _padded(heads // shape.kv_heads),
        "BLOCK_GROUP": next_power_of_2(heads // shape.kv_heads),
        "MIN_SPLIT_TOKENS": 128,
        "BLOCK_KEYS": _block_keys(shape),
        "num_warps": 4,
        "num_stages": 3,
    }


def _block_keys(shape: KvShape) -> int:
    """The keys per tile: as many as fit in 16 KiB, up to 64."""
    return min(64, (16 << 10) // _head_bytes(shape))


def _head_bytes(shape: KvShape) -> int:
    return _padded(shape.head_size) * shape.dtype.itemsize


def _padded(size: int) -> int:
    return max(int(next_power_of_2(size)), _MIN_DOT_SIZE)
