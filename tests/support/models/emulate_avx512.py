"""A pytest plugin that takes the AVX-512 bf16 path on any processor.

Packing, rounding and tile shapes are the real ones. Only the one instruction is replaced, by the
arithmetic that Intel's manual gives for it: the upper pair's product first, then the lower's.
"""

from importlib import import_module

from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.primitives import VECTOR, call


def emulated_dot(builder, total, a_pairs, b_pairs):
    words = a_pairs.type
    for half in (lambda x: builder.and_(x, words(-65536)), lambda x: builder.shl(x, words(16))):
        a, b = (builder.bitcast(half(pairs), VECTOR) for pairs in (a_pairs, b_pairs))
        total = call(builder, "llvm.fmuladd.v16f32", VECTOR, a, b, total)
    return total


jit.HAS_AVX512 = jit.HAS_BF16_DOT = True
# Only now, since it shapes its strips to the processor.
import_module("phasesplit.kernels.cpu.tile").emit_bf16_dot = emulated_dot
