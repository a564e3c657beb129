"""Gated DeltaNet's convolution and delta rule. `DeltaNet` in the interface has the state's layout.

Prefill and decode both take one token at a time, with the same arithmetic. The chunked form of the
delta rule would make a token's result depend on where the prompt was cut. A task computes one
sequence's tokens for one part of its state, which stays in the first-level cache meanwhile.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from phasesplit.core.kv.kv_layout import STATE_STRIP_COLUMNS
from phasesplit.kernels.cpu.jit import Floats, Ints, Pointer, intrinsic, kernel
from phasesplit.kernels.cpu.parallel.launch import Task
from phasesplit.kernels.cpu.pointwise import apply_activation
from phasesplit.kernels.cpu.primitives import F32, I64, at, call, exp, splat, store_vector

CONV_TASK_COLUMNS = 512
_ROW = ir.VectorType(F32, STATE_STRIP_COLUMNS)


@kernel
def _start_state(states: Pointer, stride: int, slots: Pointer, floats: int) -> Pointer:
    """Copy part of a state from the source slot to the target slot, and return it there."""
    source, target = at(states, slots[0] * stride), at(states, slots[1] * stride)
    if slots[0] < 0:
        for index in range(floats):
            target[index] = 0
    elif slots[0] != slots[1]:
        for index in range(floats):
            target[index] = source[index]
    return target


def convolve(
    task: Task,
    x: Floats,
    x_stride: int,
    weight: Floats,
    taps: int,
    channels: int,
    query_starts: Ints,
    state_slots: Ints,
    states: Floats,
    state_stride: int,
    out: Floats,
    linear: float,
    cubic: float,
) -> None:
    start, slots = query_starts[task.first_row], at(state_slots, 2 * task.first_row)
    tokens, first = query_starts[task.first_row + 1] - start, task.column * CONV_TASK_COLUMNS
    if tokens == 0:
        return
    columns, a, b = min(CONV_TASK_COLUMNS, channels - first), np.float32(linear), np.float32(cubic)
    for row in range(taps - 1):
        _start_state(at(states, row * channels + first), state_stride, slots, columns)
    # The input at a negative index is in the history, whose end this points to.
    history = at(states, slots[1] * state_stride + (taps - 1) * channels + first)
    inputs = at(x, start * x_stride + first)
    for token in range(tokens):
        total = at(out, (start + token) * channels + first)
        for index in range(columns):
            total[index] = 0
        for tap in range(taps):
            row, weights = token + tap + 1 - taps, at(weight, tap * channels + first)
            source = at(history, row * channels) if row < 0 else at(inputs, row * x_stride)
            for index in range(columns):
                total[index] += source[index] * weights[index]
        for index in range(columns):
            total[index] = apply_activation(total[index], a, b)
    for row in range(tokens + 1 - taps, tokens):
        source = at(history, row * channels) if row < 0 else at(inputs, row * x_stride)
        target = at(history, (row - tokens) * channels)
        for index in range(columns):
            target[index] = source[index]


def delta_rule(
    task: Task,
    qkv: Floats,
    gates: Floats,
    gates_stride: int,
    decay_rates: Floats,
    step_bias: Floats,
    key_heads: int,
    key_size: int,
    value_heads: int,
    value_size: int,
    query_starts: Ints,
    state_slots: Ints,
    states: Floats,
    state_stride: int,
    history_floats: int,
    out: Floats,
) -> None:
    """Run one sequence through the strip of the state that is the task's column."""
    start, end = query_starts[task.first_row], query_starts[task.first_row + 1]
    if start == end:
        return
    column, strip_floats = task.column * STATE_STRIP_COLUMNS, key_size * STATE_STRIP_COLUMNS
    head, key_width, width = column // value_size, key_heads * key_size, value_heads * value_size
    strips = at(states, history_floats + task.column * strip_floats)
    strip = _start_state(strips, state_stride, at(state_slots, 2 * task.first_row), strip_floats)
    for token in range(start, end):
        own_gates = at(gates, (token + 1) * gates_stride - 2 * value_heads + head)
        beta = np.float32(1) / (np.float32(1) + exp(-own_gates[0]))
        step = own_gates[value_heads] + step_bias[head]
        softplus = step if step > 20 else np.float32(math.log1p(exp(step)))
        decay = exp(-decay_rates[head] * softplus)
        row = at(qkv, token * (2 * key_width + width))
        query = at(row, head // (value_heads // key_heads) * key_size)
        key, value = at(query, key_width), at(row, 2 * key_width + column)
        _update_strip(
            strip, key_size, query, key, value, decay, beta, at(out, token * width + column)
        )


@intrinsic
def _update_strip(
    typing: Any,
    strip: Any,
    rows: Any,
    query: Any,
    key: Any,
    value: Any,
    decay: Any,
    beta: Any,
    out: Any,
) -> Any:
    """Apply one token's delta rule to a strip, whose rows are each one wide vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        strip, rows, query, key, value, decay, beta, out = args
        decay, beta = (splat(builder, each, _ROW.count) for each in (decay, beta))

        def load(pointer: Any) -> Any:
            return builder.load(builder.bitcast(pointer, _ROW.as_pointer()), align=1, typ=_ROW)

        def strip_row(index: Any) -> Any:
            return builder.gep(strip, [builder.mul(index, I64(_ROW.count))])

        def multiply_add(scalars: Any, index: Any, row: Any, total: Any) -> Any:
            factor = splat(builder, builder.load(builder.gep(scalars, [index])), _ROW.count)
            return call(builder, f"llvm.fmuladd.v{_ROW.count}f32", _ROW, factor, row, total)

        recalled, result = (cgutils.alloca_once_value(builder, _ROW(None)) for _ in range(2))
        with cgutils.for_range(builder, rows) as loop:
            row = load(strip_row(loop.index))
            builder.store(multiply_add(key, loop.index, row, builder.load(recalled)), recalled)
        error = builder.fsub(load(value), builder.fmul(builder.load(recalled), decay))
        delta = builder.fmul(error, beta)
        with cgutils.for_range(builder, rows) as loop:
            decayed = builder.fmul(load(strip_row(loop.index)), decay)
            row = multiply_add(key, loop.index, delta, decayed)
            store_vector(builder, row, strip_row(loop.index))
            builder.store(multiply_add(query, loop.index, row, builder.load(result)), result)
        store_vector(builder, builder.load(result), out)

    floats = types.float32
    return types.void(strip, types.int64, query, key, value, floats, floats, out), emit
