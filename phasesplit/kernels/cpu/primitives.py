"""The operations that numba lacks: pointers, 16-bit floats, and sums in a fixed order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

from phasesplit.kernels.cpu.jit import intrinsic

LANES = 16
"""Every vector has 16 floats. LLVM splits it into as many registers as the processor needs."""
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
EXP_RUN = 2 * LANES
_ALIGNMENT_BYTES = 128


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate on a 128-byte boundary, to avoid split vector loads and false sharing."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size_bytes + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT_BYTES)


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
    return splat(builder, scalar, LANES)


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty, zeros = ir.VectorType(scalar.type, lanes)(ir.Undefined), ir.VectorType(I32, lanes)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, zeros)


def slice_vector(builder: Any, vector: Any, first: int, count: int) -> Any:
    lanes = ir.VectorType(I32, count)(list(range(first, first + count)))
    return builder.shuffle_vector(vector, vector, lanes)


def prefetch(builder: Any, pointer: Any) -> None:
    """Start to read a line into the second-level cache. Any address is safe."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def forget_loads(builder: Any) -> None:
    """Make LLVM load values again. There are no registers to keep them, so they would spill."""
    builder.fence("acq_rel", "singlethread")


def emit_widen(builder: Any, value: Any, stored: Any) -> Any:
    """Turn a stored number, or a vector of them, into float32."""
    if stored == types.float32:
        return value
    floats, words = lanes_of(F32, value), lanes_of(I32, value)
    if stored == types.int16:
        return builder.fpext(builder.bitcast(value, lanes_of(ir.HalfType(), value)), floats)
    return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)


def load_widened(builder: Any, pointer: Any, stored: Any) -> Any:
    """Load 16 consecutive numbers as float32."""
    element = F32 if stored == types.float32 else ir.IntType(16)
    return emit_widen(builder, load_vector(builder, pointer, element), stored)


def load_depth(builder: Any, pointer: Any, stored: Any, depth: int) -> Any:
    """Load 16 words, and return number `depth` (0 or 1) of each as float32."""
    if stored == types.float32:
        return load_vector(builder, pointer, F32)
    pairs = load_vector(builder, pointer, I32)
    halves = builder.lshr(pairs, WORDS(16)) if depth else pairs
    return emit_widen(builder, builder.trunc(halves, ir.VectorType(ir.IntType(16), LANES)), stored)


def store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@intrinsic
def at(typing: Any, memory: Any, offset: Any) -> Any:
    """Return the pointer `memory + offset`. Unlike array indexing, it lets LLVM vectorize loops."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_array = isinstance(memory, types.Array)
        data = context.make_array(memory)(context, builder, args[0]).data if is_array else args[0]
        return builder.gep(data, [args[1]])

    return types.CPointer(memory.dtype)(memory, types.int64), emit


@intrinsic
def address(typing: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64)

    return types.int64(pointer), emit


@intrinsic
def pointer_to(typing: Any, element: Any, memory: Any) -> Any:
    """Cast an address or a pointer. `element` is a NumPy type, or a pointer to the wanted type."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.inttoptr if isinstance(memory, types.Integer) else builder.bitcast
        return cast(args[1], context.get_value_type(result))

    return result(element, memory), emit


@intrinsic
def depths_in_word(typing: Any, pointer: Any) -> Any:
    """How many of a pointer's elements fit in 32 bits. It is a constant to the compiler."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return I64(32 // pointer.dtype.bitwidth)

    return types.int64(pointer), emit


@intrinsic
def widen_vector(typing: Any, source: Any, target: Any) -> Any:
    """Copy 16 numbers as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store_vector(builder, load_widened(builder, args[0], source.dtype), args[1])

    return types.void(source, target), emit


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


def _emit_exp(builder: Any, x: Any) -> Any:
    """e ** x to about 2 units in the last place, for a float32 or a vector of them."""
    number, words = x.type, lanes_of(I32, x)
    suffix = f"v{number.count}f32" if hasattr(number, "count") else "f32"

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{suffix}", number, a, b, c)

    # The lower bound keeps later products clear of subnormal numbers, which are slow.
    for beyond, bound in (("<", number(-60.0)), (">", number(80.0))):
        x = builder.select(builder.fcmp_ordered(beyond, x, bound), bound, x)
    # Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    rounder = number(1.5 * 2**23 + 127)
    shifted = multiply_add(x, number(1.4426950408889634), rounder)
    power = builder.fsub(shifted, rounder)
    # ln 2 in two parts, the first of which multiplies exactly.
    rest = multiply_add(power, number(2.12194440e-4), multiply_add(power, number(-0.693359375), x))
    series = number(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, number(coefficient))
    two_to_the_power = builder.shl(builder.bitcast(shifted, words), words(23))
    return builder.fmul(series, builder.bitcast(two_to_the_power, number))


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_exp(builder, args[0])

    return types.float32(types.float32), emit


@intrinsic
def exp_run(typing: Any, pointer: Any, shift: Any, scale: Any) -> Any:
    """Replace each x of EXP_RUN numbers with exp((x - shift) * scale).

    An exponential is a long chain of dependent instructions, so several vectors go at once.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        run = ir.VectorType(F32, EXP_RUN)
        x = builder.load(builder.bitcast(args[0], run.as_pointer()), align=1, typ=run)
        shifts, scales = (splat(builder, each, EXP_RUN) for each in args[1:])
        x = builder.fmul(builder.fsub(x, shifts), scales)
        store_vector(builder, _emit_exp(builder, x), args[0])

    return types.void(pointer, types.float32, types.float32), emit


def _reduction(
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


reduce_sum = _reduction(0.0, lambda builder, a, b: builder.fadd(a, b))
reduce_sum_squares = _reduction(0.0, lambda builder, a, b: builder.fadd(a, b), square=True)
reduce_max = _reduction(
    -np.inf, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
