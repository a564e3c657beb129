"""The CPU kernels behind the common interface. Activations are float32 whatever the dtype."""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from phasesplit.core.activations import Activation
from phasesplit.kernels.cpu import attention, int8, linear, pointwise
from phasesplit.kernels.cpu.cache import CpuCache
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT
from phasesplit.kernels.cpu.packing import PackedMatrix, Packer
from phasesplit.kernels.cpu.tile import STRIP_COLUMNS, TILE_COLUMNS
from phasesplit.kernels.interface import Batch, KvShape

Array = NDArray[Any]


class CpuKernels:
    def __init__(
        self, dtype: torch.dtype, bf16_dot: bool = HAS_BF16_DOT, quantized: bool = False
    ) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self._bf16_dot = bf16_dot and dtype == torch.bfloat16
        self._quantized = quantized
        self._packer = Packer(dtype, quantized)
        self._threads = 1

    def use_threads(self, threads: int) -> None:
        """Call from the thread that runs the kernels: both settings belong to it."""
        self._threads = threads
        # torch only samples here, and its sums must not be divided by a varying thread count.
        torch.set_num_threads(1)
        if threads > 1:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))

    def adopt(self, tensor: torch.Tensor) -> Array:
        return tensor.numpy()

    def expose(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> PackedMatrix:
        return self._packer.pack(weight, bias)

    def new_cache(self, shape: KvShape, blocks: int) -> CpuCache:
        return CpuCache(shape, blocks)

    def embed(self, token_ids: Array, table: PackedMatrix) -> Array:
        unpack_rows = int8.unpack_rows if self._quantized else linear.unpack_rows
        return unpack_rows(token_ids, table.strips, table.inputs)

    def take_rows(self, x: Array, rows: Array) -> Array:
        return x.take(rows, axis=0)

    def linear(self, x: Array, matrix: PackedMatrix) -> Array:
        if matrix.padded_inputs != matrix.inputs:
            x = np.pad(x, ((0, 0), (0, matrix.padded_inputs - matrix.inputs)))
        if self._quantized:
            x = int8.quantize(x)
        elif self._bf16_dot:
            x = linear.round_to_bfloat16(x)
        out = np.empty((len(x), len(matrix.strips) * STRIP_COLUMNS), np.float32)
        if self._threads == 1:
            linear.multiply(x, matrix.strips, out, 0, 1)
        else:
            linear.multiply_in_parallel(x, matrix.strips, out, self._threads)
        if matrix.outputs % TILE_COLUMNS:
            out = np.ascontiguousarray(out[:, : matrix.outputs])
        if matrix.bias is not None:
            out += matrix.bias
        return out

    def add_norm(
        self, x: Array, residual: Array | None, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        if residual is None:
            residual = np.zeros_like(x)
        pointwise.add_norm(x, residual, weight, eps)
        return x, residual

    def norm_slices(self, x: Array, gains: Array, eps: float) -> Array:
        pointwise.norm_slices(x, gains, eps)
        return x

    def gate(self, gate_up: Array, activation: Activation) -> Array:
        return pointwise.gate(gate_up, *activation.coefficients)

    def rotate_and_store(
        self, qkv: Array, rope: Array, batch: Batch[Array], cache: CpuCache, layer: int
    ) -> Array:
        keys, values, size = cache.keys[layer], cache.values[layer], rope.shape[1]
        shape = (len(keys), len(qkv), qkv.shape[1] // (len(keys) * size) - 2, size)
        queries = np.empty(shape, np.uint16 if self._bf16_dot else np.float32)
        pointwise.rotate_and_store(qkv, rope, batch.positions, batch.slots, keys, values, queries)
        return queries

    def attend(
        self, queries: Array, batch: Batch[Array], cache: CpuCache, layer: int, window: int = 0
    ) -> Array:
        tokens = len(batch.positions)
        out = np.empty((tokens, queries.size // tokens), np.float32)
        keys, values = cache.keys[layer], cache.values[layer]
        layout = (batch.query_starts, batch.positions, batch.horizons, batch.block_tables, window)
        if self._threads == 1:
            attention.attend(queries, keys, values, *layout, out, 0, 1)
        else:
            attention.attend_in_parallel(queries, keys, values, *layout, out, self._threads)
        return out
