"""Reading and writing an FP8 (E4M3) KV cache, whose elements numba sees as uint8.

It has the layout of the other dtypes, with four depths in a word of keys. A tile of few rows
decodes KV in registers. Otherwise a segment is first widened into scratch memory, where the
products for wider dtypes read it. Decoding is exact, so both ways give the same bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu.jit import Pointer, intrinsic, kernel
from phasesplit.kernels.cpu.primitives import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    WORDS,
    at,
    call,
    load_vector,
    prefetch,
    put,
    store_vector,
    widen_vector,
)
from phasesplit.kernels.cpu.tile import PagedKeysProduct, PagedValuesProduct
from phasesplit.kernels.fp8 import FP8_MAX

DEPTHS_IN_WORD = 4
_I8, _I16 = ir.IntType(8), ir.IntType(16)
_HALF_WORDS = ir.VectorType(_I16, LANES)


def _decode(builder: Any, codes: Any) -> Any:
    """Turn 16 bytes into float32. The two codes of NaN give 480 and -480.

    The fields move to their places in a float16, and a product corrects the exponent's bias. Going
    straight to float32 would make subnormal operands, which are very slow.
    """
    shifted = builder.shl(builder.sext(codes, _HALF_WORDS), _HALF_WORDS(7))
    bits = builder.and_(shifted, _HALF_WORDS(~0x4000))
    halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
    return builder.fmul(builder.fpext(halves, VECTOR), VECTOR(256.0))


def _load_depth(builder: Any, pointer: Any, depth: int) -> Any:
    """Load 16 words of keys, and return one depth of each as float32."""
    words = builder.lshr(load_vector(builder, pointer, I32), WORDS(8 * depth))
    return _decode(builder, builder.trunc(words, ir.VectorType(_I8, LANES)))


def _encode(builder: Any, x: Any) -> Any:
    """Round a float32 to the nearest E4M3, ties to even. It saturates."""
    magnitude = call(builder, "llvm.fabs.f32", F32, x)
    is_in_range = builder.fcmp_ordered("<", magnitude, F32(FP8_MAX))
    magnitude = builder.select(is_in_range, magnitude, F32(FP8_MAX))
    # Drop 20 bits of the mantissa, and change the exponent's bias from 127 to 7.
    bits = builder.bitcast(magnitude, I32)
    odd = builder.and_(builder.lshr(bits, I32(20)), I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFFF))), I32(20))
    normal = builder.sub(rounded, I32(120 << 3))
    # Subnormal numbers are multiples of 2 ** -9, which is also float32's spacing at 2 ** 14.
    subnormal = builder.bitcast(builder.fadd(magnitude, F32(2.0**14)), I32)
    code = builder.select(builder.fcmp_ordered("<", magnitude, F32(2.0**-6)), subnormal, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(x, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.or_(code, sign), _I8)


class Fp8KeysProduct(PagedKeysProduct):
    def _widened(self, source: Any, part: int) -> Any:
        return _load_depth(self.builder, source, part)


class Fp8ValuesProduct(PagedValuesProduct):
    def _widened(self, source: Any, part: int) -> Any:
        return _decode(self.builder, load_vector(self.builder, source, _I8))


@intrinsic
def _put_fp8(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(_encode(builder, args[2]), builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.int64, types.float32), emit


@intrinsic
def _widen_fp8_vector(typing: Any, source: Any, target: Any) -> Any:
    """Copy 16 numbers as float32 or bfloat16, by the type of `target`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _decode(builder, load_vector(builder, args[0], _I8))
        if target.dtype == types.uint16:
            high_halves = builder.lshr(builder.bitcast(vector, WORDS), WORDS(16))
            vector = builder.trunc(high_halves, _HALF_WORDS)
        store_vector(builder, vector, args[1])

    return types.void(source, target), emit


@intrinsic
def _widen_key_words(typing: Any, source: Any, target: Any, ahead: Any) -> Any:
    """Copy 16 words of keys as four vectors of float32, or as two of bfloat16 pairs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetch(builder, args[2])
        vectors = [_load_depth(builder, args[0], depth) for depth in range(DEPTHS_IN_WORD)]
        if target.dtype == types.uint16:
            bits = [builder.bitcast(each, WORDS) for each in vectors]
            vectors = [builder.or_(builder.lshr(bits[i], WORDS(16)), bits[i + 1]) for i in (0, 2)]
        for index, vector in enumerate(vectors):
            offset = I64(index * DEPTHS_IN_WORD * LANES // len(vectors))
            store_vector(builder, vector, builder.gep(args[1], [offset]))

    return types.void(source, target, ahead), emit


def put_kv(pointer: Pointer, index: int, value: np.float32) -> None:
    """`put`, for FP8 too. Only kernels can call it."""


def _put_kv(pointer: Any, index: Any, value: Any) -> Any:
    store = _put_fp8 if pointer.dtype == types.uint8 else put
    return lambda pointer, index, value: store(pointer, index, value)


def widen_kv_vector(source: Pointer, target: Pointer) -> None:
    """`widen_vector`, for FP8 too. Only kernels can call it."""


def _widen_kv_vector(source: Any, target: Any) -> Any:
    widen = _widen_fp8_vector if source.dtype == types.uint8 else widen_vector
    return lambda source, target: widen(source, target)


# Not strict, because numba would otherwise require the lambdas to have the same annotations.
overload(put_kv, strict=False)(_put_kv)
overload(widen_kv_vector, strict=False)(_widen_kv_vector)


@kernel
def widen_keys(
    keys: Pointer, table: Pointer, blocks: int, size: int, out: Pointer, ahead: Pointer
) -> None:
    """Copy the first `blocks` panels in `table` to `out`, and prefetch those of `ahead`."""
    panel = BLOCK_TOKENS * size
    for block in range(blocks):
        source, later = at(keys, table[block] * panel), at(ahead, table[block] * panel)
        for first in range(0, panel, DEPTHS_IN_WORD * LANES):
            _widen_key_words(at(source, first), at(out, block * panel + first), at(later, first))


@kernel
def widen_value_rows(values: Pointer, table: Pointer, blocks: int, size: int, out: Pointer) -> None:
    """Copy the first `blocks` blocks of values in `table` to `out`, in the same layout."""
    panel = BLOCK_TOKENS * size
    for block in range(blocks):
        source = at(values, table[block] * panel)
        for first in range(0, panel, LANES):
            _widen_fp8_vector(at(source, first), at(out, block * panel + first))
