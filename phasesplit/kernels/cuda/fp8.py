"""Conversions of FP8 (E4M3) numbers, kept as bytes because Triton lacks the type before sm_89."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from phasesplit.kernels import fp8

FP8_MAX = tl.constexpr(fp8.FP8_MAX)


@triton.jit
def decode_fp8(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`codes` are bytes. The two codes of NaN may give any value."""
    if cuda_capability_geq(8, 9):
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Move the fields to their places in a float16, and correct the exponent's bias.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        halves = bits.to(tl.float16, bitcast=True) * 256.0
    # The instruction that converts float16 straight to bfloat16 is slower than these two.
    return halves if dtype == tl.float16 else halves.to(tl.float32).to(dtype)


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
