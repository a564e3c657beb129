"""Emits dot products of bytes, with the best instructions that the processor has.

Each lane has four weights and four int8 inputs. Every method is exact, so all give the same sums.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.primitives import I32, LANES, VECTOR, WORDS, call, slice_vector

BYTES, HALVES = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
INTEGER_BIAS, _INTEGER_BIAS_BITS = 1.5 * 2**23, 0x4B400000
"""Adding an integer below 2 ** 22 to this float's bits adds that integer to its value."""


class ByteDot:
    """For any processor: unsigned weights, widened to 16 bits. An accumulator is 16 words."""

    takes_signed_weights = False

    def start(self, builder: Any, first_pairs: Any, second_pairs: Any) -> Any:
        """Return the word from which an accumulator starts, so that it includes two integers.

        One belongs to the first two depths of each step, and one to the other two.
        """
        return builder.add(first_pairs, second_pairs)

    def add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        # LLVM knows this pattern as a multiply-add of 16-bit pairs.
        a, b, eight = builder.bitcast(weights, HALVES), builder.bitcast(inputs, HALVES), HALVES(8)
        wide = ir.VectorType(I32, 2 * LANES)
        for left, right in ((builder.shl(a, eight), builder.shl(b, eight)), (a, b)):
            factors = builder.lshr(left, eight), builder.ashr(right, eight)
            products = builder.mul(*(builder.sext(factor, wide) for factor in factors))
            even, odd = (
                builder.shuffle_vector(products, products, WORDS(list(range(first, 2 * LANES, 2))))
                for first in (0, 1)
            )
            total = builder.add(total, builder.add(even, odd))
        return total

    def scaled(self, builder: Any, total: Any, scales: Any) -> Any:
        return builder.fmul(builder.sitofp(total, VECTOR), scales)


class VnniDot(ByteDot):
    """`vpdpbusd`. Accumulators start from the bits of INTEGER_BIAS, so they need no conversion.

    That is exact if a scale times INTEGER_BIAS is, so packing clears each scale's last two bits.
    """

    def start(self, builder: Any, first_pairs: Any, second_pairs: Any) -> Any:
        return builder.add(builder.add(first_pairs, second_pairs), I32(_INTEGER_BIAS_BITS))

    def add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, total, weights, inputs)

    def scaled(self, builder: Any, total: Any, scales: Any) -> Any:
        bias = builder.fmul(scales, VECTOR([-INTEGER_BIAS] * LANES))
        return call(
            builder, "llvm.fma.v16f32", VECTOR, builder.bitcast(total, VECTOR), scales, bias
        )


class SmallWeightsDot(ByteDot):
    """`vpmaddubsw` for 4-bit weights, with two 16-bit sums in each word.

    They may wrap around on the way. The final ones fit: 32 x 8 x 127 for a block of 64 in INT4, and
    16 x 12 x 127 for a block of 32 in FP4.
    """

    def start(self, builder: Any, first_pairs: Any, second_pairs: Any) -> Any:
        low = builder.and_(first_pairs, I32(0xFFFF))
        return builder.or_(low, builder.shl(second_pairs, I32(16)))

    def add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        pairs = _x86(builder, "pmadd.ub.sw", BYTES, HALVES, weights, inputs)
        return builder.bitcast(builder.add(builder.bitcast(total, HALVES), pairs), WORDS)

    def scaled(self, builder: Any, total: Any, scales: Any) -> Any:
        return super().scaled(builder, _add_pairs(builder, total), scales)


class SignedDot(ByteDot):
    """`vpmaddubsw` for int8 weights. Their signs move to the inputs, so that it cannot saturate."""

    takes_signed_weights = True

    def add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        weights = builder.bitcast(weights, BYTES)
        magnitudes = call(builder, "llvm.abs.v64i8", BYTES, weights, ir.IntType(1)(0))
        signed = _x86(builder, "psign.b", BYTES, BYTES, inputs, weights)
        pairs = _x86(builder, "pmadd.ub.sw", BYTES, HALVES, magnitudes, signed)
        return builder.add(total, _add_pairs(builder, pairs))


def dot_for(code_bits: int) -> ByteDot:
    if jit.HAS_INT8_DOT:
        return VnniDot()
    if jit.HAS_AVX2 and code_bits == 4:
        return SmallWeightsDot()
    # AVX-512 has no instruction to move signs.
    return SignedDot() if jit.HAS_AVX2 and not jit.HAS_AVX512_BYTES else ByteDot()


def look_up(builder: Any, table: Sequence[int], indexes: Any) -> Any:
    """Replace each byte of 16 words, which is below 16, with that entry of `table`."""
    if jit.HAS_AVX2:
        found = _x86(builder, "pshuf.b", BYTES, BYTES, BYTES([*table] * 4), indexes)
    else:
        found, indexes = BYTES(None), builder.bitcast(indexes, BYTES)
        for index, entry in enumerate(table):
            matches = builder.icmp_unsigned("==", indexes, BYTES(index))
            found = builder.select(matches, BYTES(entry), found)
    return builder.bitcast(found, WORDS)


def _add_pairs(builder: Any, halves: Any) -> Any:
    return _x86(builder, "pmadd.wd", HALVES, WORDS, halves, HALVES(1))


_AVX512_NAMES = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d", "pshuf.b": "pshuf.b"}


def _x86(builder: Any, name: str, operand: Any, result: Any, *operands: Any) -> Any:
    """Apply an AVX2 instruction to 64-byte vectors: in its AVX-512 form, or else to each half."""
    vectors = [builder.bitcast(each, operand) for each in operands]
    if jit.HAS_AVX512_BYTES:
        return call(builder, f"llvm.x86.avx512.{_AVX512_NAMES[name]}.512", result, *vectors)
    half, size = ir.VectorType(result.element, result.count // 2), operand.count // 2
    low, high = (
        call(
            builder,
            f"llvm.x86.avx2.{name}",
            half,
            *(slice_vector(builder, each, first, size) for each in vectors),
        )
        for first in (0, size)
    )
    order = ir.VectorType(I32, result.count)(list(range(result.count)))
    return builder.shuffle_vector(low, high, order)
