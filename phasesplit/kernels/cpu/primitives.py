"""The operations that numba lacks: pointers, 16-bit floats, and sums in a fixed order."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from phasesplit.kernels.cpu.jit import intrinsic, kernel

LANES = 16
"""Every vector has 16 floats. LLVM splits it into as many registers as the processor needs."""
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def lanes_of(element: Any, like: Any) -> Any:
    """Return `element`, or a vector of them if the value `like` is a vector."""
    return ir.VectorType(element, like.type.count) if hasattr(like.type, "count") else element


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def load_vector(builder: Any, pointer: Any, element: Any) -> Any:
    vector = ir.VectorType(element, LANES)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1, typ=vector)


def load_splat(builder: Any, pointer: Any, element: Any) -> Any:
    scalar = builder.load(builder.bitcast(pointer, element.as_pointer()), align=1, typ=element)
    empty = ir.VectorType(element, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, WORDS(None))


def prefetch(builder: Any, pointer: Any) -> None:
    """Start to read a line into the second-level cache. Any address is safe."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def emit_widen(builder: Any, value: Any, stored: Any) -> Any:
    """Turn a stored number, or a vector of them, into float32."""
    if stored == types.float32:
        return value
    floats, words = lanes_of(F32, value), lanes_of(I32, value)
    if stored == types.int16:
        return builder.fpext(builder.bitcast(value, lanes_of(ir.HalfType(), value)), floats)
    return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)


@intrinsic
def at(typing: Any, array: Any, offset: Any) -> Any:
    """Point into an array's memory. Unlike an index, a pointer lets LLVM vectorize a loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.gep(data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), emit


@intrinsic
def widen(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_widen(builder, args[0], value)

    return types.float32(value), emit


@intrinsic
def put(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Store a float32 in the pointer's own type, rounded to nearest even."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, offset, number = args
        half_word = ir.IntType(16)
        if pointer.dtype == types.int16:
            number = builder.bitcast(builder.fptrunc(number, ir.HalfType()), half_word)
        elif pointer.dtype == types.uint16:
            bits = builder.bitcast(number, I32)
            odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
            rounded = builder.add(bits, builder.add(odd, I32(0x7FFF)))
            number = builder.trunc(builder.lshr(rounded, I32(16)), half_word)
        builder.store(number, builder.gep(target, [offset]))

    return types.void(pointer, types.int64, types.float32), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.fmuladd.f32", F32, *args)

    return types.float32(types.float32, types.float32, types.float32), emit


@intrinsic
def _shift_into_exponent(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], I32), I32(23)), F32)

    return types.float32(types.float32), emit


@kernel
def exp(x: Any) -> Any:
    """e ** x to about 2 units in the last place, in a form that vectorizes."""
    # The lower bound keeps later products clear of subnormal numbers, which are slow.
    x = np.float32(-60) if x < np.float32(-60) else x
    x = np.float32(80) if x > np.float32(80) else x
    # Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    rounder = np.float32(1.5 * 2**23 + 127)
    shifted = multiply_add(x, 1.4426950408889634, rounder)
    power = shifted - rounder
    # ln 2 in two parts, the first of which multiplies exactly.
    rest = multiply_add(power, 2.12194440e-4, multiply_add(power, -0.693359375, x))
    series = multiply_add(rest, 1 / 720, 1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    return series * _shift_into_exponent(shifted)


def _fold(
    start: float, combine: Callable[[Any, Any, Any], Any], square: bool = False
) -> Callable[..., Any]:
    """Make a reduction over (pointer, count) whose order depends on the count alone."""

    def definition(typing: Any, pointer: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def include(total: Any, value: Any) -> None:
                value = builder.fmul(value, value) if square else value
                builder.store(combine(builder, builder.load(total), value), total)

            data, length = args
            whole = builder.and_(length, I64(-LANES))
            lanes = cgutils.alloca_once_value(builder, VECTOR([start] * LANES))
            with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (index, _):
                include(lanes, load_vector(builder, builder.gep(data, [index]), F32))
            vector = builder.load(lanes)
            for half in (8, 4, 2, 1):
                order = WORDS([lane ^ half for lane in range(LANES)])
                vector = combine(builder, vector, builder.shuffle_vector(vector, vector, order))
            total = cgutils.alloca_once_value(builder, builder.extract_element(vector, I32(0)))
            with cgutils.for_range_slice(builder, whole, length, I64(1)) as (index, _):
                include(total, builder.load(builder.gep(data, [index])))
            return builder.load(total)

        return types.float32(types.CPointer(types.float32), types.int64), emit

    return intrinsic(definition)


total_of = _fold(0.0, lambda builder, a, b: builder.fadd(a, b))
total_of_squares = _fold(0.0, lambda builder, a, b: builder.fadd(a, b), square=True)
largest_of = _fold(
    -np.inf, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
