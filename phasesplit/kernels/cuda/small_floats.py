"""Conversions of FP8 (E4M3) and FP4 (E2M1) numbers in Triton, which keeps them as integers.

Triton has no FP4 type, and no E4M3 type before compute capability 8.9.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from phasesplit.kernels import fp8

FP8_MAX = tl.constexpr(fp8.FP8_MAX)


@triton.jit
def as_bits(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Extend integers to the width of the float type `dtype`."""
    return codes.to(tl.int32 if dtype == tl.float32 else tl.int16)


@triton.jit
def _decode(
    codes: tl.tensor, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Decode floats that are given as signed integers, whose sign bit is the float's.

    The exponent and mantissa move to their places in `dtype`, and a product corrects the exponent's
    bias. That is exact for subnormal numbers too.
    """
    SHIFT: tl.constexpr = dtype.fp_mantissa_width - MANTISSA_BITS
    MAGNITUDE: tl.constexpr = ((1 << (EXPONENT_BITS + MANTISSA_BITS)) - 1) << SHIFT
    SIGN: tl.constexpr = -(1 << (dtype.primitive_bitwidth - 1))
    BIAS: tl.constexpr = (1 << (EXPONENT_BITS - 1)) - 1
    bits = (as_bits(codes, dtype) << SHIFT) & (SIGN | MAGNITUDE)
    return bits.to(dtype, bitcast=True) * tl.full((), 2.0 ** (dtype.exponent_bias - BIAS), dtype)


@triton.jit
def decode_fp4(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`codes` are sign-extended from four bits."""
    return _decode(codes, 2, 1, dtype)


@triton.jit
def decode_fp8(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`codes` are bytes. The two codes of NaN may give any value."""
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        values = _decode(codes.to(tl.int8, bitcast=True), 4, 3, dtype)
    return values


@triton.jit
def encode_fp8(x: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest E4M3, ties to even, and return its byte. It saturates."""
    magnitude = tl.where(tl.abs(x) < FP8_MAX, tl.abs(x), FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drop 20 bits of the mantissa, and change the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Subnormal numbers are multiples of 2 ** -9, which is also float32's spacing at 2 ** 14.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(magnitude < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)
