"""bfloat16 matrix products on Intel AMX (Sapphire Rapids and later).

AMX has eight tile registers of up to 16 rows of 64 bytes. One instruction adds the product of a
tile of A [rows, 32 depths] and a tile of B [16 pairs of depths, 16 columns] to a float32 tile.
Packed weights and the cache's keys already have B's layout. Rows do not affect each other, so
results are batch-invariant as long as every batch size, even one row, goes through AMX.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.jit import Pointer, kernel
from phasesplit.kernels.cpu.primitives import (
    F32,
    I32,
    I64,
    LANES,
    WORDS,
    at,
    call,
    load_vector,
    prefetch,
    store_vector,
)

TILE_ROWS = 16
TILE_DEPTH = 32
COLUMNS = 4 * LANES
"""The width of B in one call of `multiply`: four tiles."""
_ROW_BYTES = 64
_I8, _I16 = ir.IntType(8), ir.IntType(16)


def enable() -> bool:
    """Ask Linux to let this process use the tile registers. Return whether AMX can be used."""
    if not jit.HAS_AMX or sys.platform != "linux":
        return False
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def _instruction(name: str) -> Callable[..., None]:
    """Wrap an AMX instruction. Integer literals name tile registers; strides are in bytes."""

    def definition(typing: Any, *arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def operand(kind: Any, value: Any) -> Any:
                if isinstance(kind, types.IntegerLiteral):
                    return _I8(kind.literal_value)
                is_pointer = isinstance(kind, types.CPointer)
                return builder.bitcast(value, cgutils.voidptr_t) if is_pointer else value

            # Without AMX, emit nothing. The calling kernels must compile, but never reach this.
            if jit.HAS_AMX:
                operands = map(operand, arguments, cgutils.unpack_tuple(builder, args[0]))
                call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)

        return types.void(types.StarArgTuple.from_types(arguments)), emit

    return jit.intrinsic(definition, prefer_literal=True)


_zero = _instruction("tilezero")
_load = _instruction("tileloadd64")
_store = _instruction("tilestored64")
_dot = _instruction("tdpbf16ps")


@jit.intrinsic
def configure(typing: Any, rows: Any) -> Any:
    """Set this thread's tile shapes: `rows` rows for tiles 0-3 (sums) and 4-5 (A), 16 for B."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not jit.HAS_AMX:
            return
        # The layout of TILECFG: the palette, each tile's bytes per row, then each tile's rows.
        fixed = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[TILE_ROWS] * 8, *[0] * 8]
        config = ir.VectorType(_I8, len(fixed))(fixed)
        for tile in range(6):
            config = builder.insert_element(config, builder.trunc(args[0], _I8), I32(48 + tile))
        memory = builder.bitcast(cgutils.alloca_once_value(builder, config), cgutils.voidptr_t)
        call(builder, "llvm.x86.ldtilecfg", ir.VoidType(), memory)

    return types.void(types.int64), emit


@jit.intrinsic
def _prefetch_lines(typing: Any, start: Any, lines: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = builder.bitcast(args[0], cgutils.voidptr_t)
        with cgutils.for_range(builder, args[1]) as line:
            prefetch(builder, builder.gep(first, [builder.mul(line.index, I64(_ROW_BYTES))]))

    return types.void(start, types.int64), emit


@kernel
def multiply(
    out: Pointer,
    out_stride: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    depth: int,
    ahead: Pointer,
    ahead_lines: int,
) -> None:
    """out [rows, 64] = A B, for B of [pairs of depths, 64 columns, 2].

    After each 32 depths, it prefetches the next `ahead_lines` cache lines from `ahead`.
    """
    _zero(0), _zero(1), _zero(2), _zero(3)
    b_stride_bytes = np.int64(4 * _ROW_BYTES)
    for first in range(0, depth, TILE_DEPTH):
        pairs = at(b, first * 4 * LANES)
        _load(4, at(a, first), 2 * a_stride)
        _load(6, pairs, b_stride_bytes), _dot(0, 4, 6)
        _load(7, at(pairs, 2 * LANES), b_stride_bytes), _dot(1, 4, 7)
        _load(6, at(pairs, 4 * LANES), b_stride_bytes), _dot(2, 4, 6)
        _load(7, at(pairs, 6 * LANES), b_stride_bytes), _dot(3, 4, 7)
        _prefetch_lines(at(ahead, first * ahead_lines), ahead_lines)
    _store(0, out, 4 * out_stride)
    _store(1, at(out, LANES), 4 * out_stride)
    _store(2, at(out, 2 * LANES), 4 * out_stride)
    _store(3, at(out, 3 * LANES), 4 * out_stride)


@kernel
def multiply_keys(
    scores: Pointer,
    stride: int,
    queries: Pointer,
    size: int,
    keys: Pointer,
    table: Pointer,
    blocks: int,
    ahead: Pointer,
    prefetches: bool,
) -> None:
    """Compute scores = queries x keys, for the first `blocks` cache blocks in `table`.

    If `prefetches` is set, it also prefetches the same blocks of `ahead`, which holds the values.
    """
    block_elements, row_bytes = BLOCK_TOKENS * size, np.int64(_ROW_BYTES)
    for index in range(0, blocks, 2):
        # Two blocks at once, to hide the latency of the dot product. An odd last block repeats.
        left = table[index] * block_elements
        right = table[min(index + 1, blocks - 1)] * block_elements
        _prefetch_lines(at(ahead, left), size // 2 if prefetches else 0)
        _prefetch_lines(at(ahead, right), size // 2 if prefetches else 0)
        _zero(0), _zero(1)
        for first in range(0, size, TILE_DEPTH):
            _load(4, at(queries, first), 2 * size)
            _load(6, at(keys, left + first * LANES), row_bytes), _dot(0, 4, 6)
            _load(7, at(keys, right + first * LANES), row_bytes), _dot(1, 4, 7)
        _store(0, at(scores, index * BLOCK_TOKENS), 4 * stride)
        _store(1, at(scores, (index + 1) * BLOCK_TOKENS), 4 * stride)


@kernel
def pack_values(
    values: Pointer,
    table: Pointer,
    length: int,
    size: int,
    out: Pointer,
    max_length: int,
    ahead: Pointer,
    ahead_table: Pointer,
) -> None:
    """Copy cached values into B's layout, [size / 64, max_length / 2, 64, 2], as whole tiles.

    It also prefetches the next task's keys: the blocks of `ahead` that `ahead_table` lists.
    """
    for token in range(0, length + -length % TILE_DEPTH, 2):
        block, offset = token // BLOCK_TOKENS, token % BLOCK_TOKENS
        # Slots past the end may hold NaN, which a weight of zero would not cancel.
        real_tokens = min(max(length - token, 0), 2)
        source = at(values, (table[block] * BLOCK_TOKENS + offset) * size if real_tokens else 0)
        _prefetch_lines(at(ahead, (ahead_table[block] * BLOCK_TOKENS + offset) * size), size // 16)
        for strip in range(0, size, COLUMNS):
            target = at(out, strip * max_length + token * COLUMNS)
            for first in range(0, COLUMNS, LANES):
                even = at(source, strip + first)
                _interleave(even, at(even, size), real_tokens, at(target, 2 * first))


@jit.intrinsic
def _interleave(typing: Any, even: Any, odd: Any, real_rows: Any, out: Any) -> Any:
    """Store 16 pairs from two rows of bfloat16. Rows beyond `real_rows` count as zeros."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(index: int) -> Any:
            words = builder.zext(load_vector(builder, args[index], _I16), WORDS)
            is_real = builder.icmp_signed(">", args[2], I64(index))
            return builder.select(is_real, words, WORDS(None))

        store_vector(builder, builder.or_(row(0), builder.shl(row(1), WORDS(16))), args[3])

    return types.void(even, odd, types.int64, out), emit


@jit.intrinsic
def round_to_bfloat16(typing: Any, source: Any, out: Any) -> Any:
    """Round 32 float32 numbers. `out` may be the same address as `source`, or a lower one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not jit.HAS_AMX:
            return
        low, high = (load_vector(builder, builder.gep(args[0], [I64(i)]), F32) for i in (0, LANES))
        name, halves = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_I16, TILE_DEPTH)
        store_vector(builder, call(builder, name, halves, high, low), args[1])

    return types.void(source, out), emit
