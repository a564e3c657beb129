"""Kernels that treat each token independently: norms, activations and RoPE."""

from typing import Any

import numpy as np

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu.cache import padded
from phasesplit.kernels.cpu.fp8_kv import put_kv
from phasesplit.kernels.cpu.jit import Floats, Ints, Pointer, Stored, kernel
from phasesplit.kernels.cpu.parallel.launch import Task
from phasesplit.kernels.cpu.primitives import (
    LANES,
    at,
    exp,
    pointer_to,
    reduce_sum,
    reduce_sum_squares,
)

TASK_ROWS = 4
ROTATE_TASK_ROWS = 2 * BLOCK_TOKENS
"""A block's keys share cache lines, so large tasks keep threads from writing to the same block."""
GATE_TASK_COLUMNS = 2048


def add_norm(
    task: Task, x: Floats, residual: Floats, add: bool, gain: Floats, width: int, eps: float
) -> None:
    """Add x to the residual (or start the residual as x), and replace x with the sum's norm."""
    for token in range(task.first_row, task.end_row):
        row, total = at(x, token * width), at(residual, token * width)
        for index in range(width):
            total[index] = total[index] + row[index] if add else row[index]
        scale = np.float32(1 / np.sqrt(reduce_sum_squares(total, width) / width + eps))
        for index in range(width):
            row[index] = total[index] * scale * gain[index]


def add_layer_norm(
    task: Task,
    x: Floats,
    residual: Floats,
    add: bool,
    gain: Floats,
    bias: Floats,
    width: int,
    eps: float,
) -> None:
    """The same as `add_norm`, with LayerNorm instead of RMSNorm."""
    for token in range(task.first_row, task.end_row):
        row, total = at(x, token * width), at(residual, token * width)
        for index in range(width):
            total[index] = total[index] + row[index] if add else row[index]
        mean = np.float32(reduce_sum(total, width) / width)
        for index in range(width):
            row[index] = total[index] - mean
        scale = np.float32(1 / np.sqrt(reduce_sum_squares(row, width) / width + eps))
        for index in range(width):
            row[index] = row[index] * scale * gain[index] + bias[index]


def norm_slices(
    task: Task, x: Floats, width: int, gains: Floats, slices: int, size: int, eps: float
) -> None:
    for token in range(task.first_row, task.end_row):
        for part in range(slices):
            row, gain = at(x, token * width + part * size), at(gains, part * size)
            scale = np.float32(1 / np.sqrt(reduce_sum_squares(row, size) / size + eps))
            for index in range(size):
                row[index] = row[index] * scale * gain[index]


@kernel
def apply_activation(x: Any, linear: Any, cubic: Any) -> Any:
    """x * sigmoid(linear * x + cubic * x ** 3), which covers both SiLU and tanh GELU."""
    return x / (np.float32(1) + exp(-x * (linear + cubic * x * x)))


def activate(task: Task, x: Floats, width: int, linear: float, cubic: float) -> None:
    a, b, rows = np.float32(linear), np.float32(cubic), at(x, task.first_row * width)
    for index in range((task.end_row - task.first_row) * width):
        rows[index] = apply_activation(rows[index], a, b)


def gate(
    task: Task, gate_up: Floats, out: Floats, width: int, linear: float, cubic: float, limit: float
) -> None:
    """A `limit` other than 0 selects `ClampedSwiglu`."""
    a, b, top = np.float32(linear), np.float32(cubic), np.float32(limit)
    first = task.column * GATE_TASK_COLUMNS
    for token in range(task.first_row, task.end_row):
        gates, row = at(gate_up, 2 * token * width + first), at(out, token * width + first)
        up, columns = at(gates, width), min(GATE_TASK_COLUMNS, width - first)
        for index in range(columns if limit else 0):
            gates[index] = top if gates[index] > top else gates[index]
            clamped = top if up[index] > top else -top if up[index] < -top else up[index]
            up[index] = clamped + np.float32(1)
        for index in range(columns):
            row[index] = apply_activation(gates[index], a, b) * up[index]


def gate_columns(
    task: Task,
    gates: Floats,
    width: int,
    x: Floats,
    x_stride: int,
    first_column: int,
    linear: float,
    cubic: float,
) -> None:
    a, b = np.float32(linear), np.float32(cubic)
    for token in range(task.first_row, task.end_row):
        row, factors = at(gates, token * width), at(x, token * x_stride + first_column)
        for index in range(width):
            row[index] = apply_activation(row[index], a, b) * factors[index]


def sigmoid_gate(task: Task, x: Floats, width: int, gates: Floats, gates_width: int) -> None:
    for token in range(task.first_row, task.end_row):
        row, own = at(x, token * width), at(gates, token * gates_width)
        if gates_width == 1:
            divisor = np.float32(1) + exp(-own[0])
            for index in range(width):
                row[index] /= divisor
        else:
            for index in range(width):
                row[index] /= np.float32(1) + exp(-own[index])


def add(task: Task, x: Floats, y: Floats, width: int, scale: float) -> None:
    rows, others = at(x, task.first_row * width), at(y, task.first_row * width)
    for index in range((task.end_row - task.first_row) * width):
        rows[index] = (rows[index] + others[index]) * np.float32(scale)


def soft_cap(task: Task, x: Floats, width: int, cap: float) -> None:
    """This uses tanh(x) = 1 - 2 / (1 + exp(2 x))."""
    top, slope, first = np.float32(cap), np.float32(2 / cap), task.column * GATE_TASK_COLUMNS
    for token in range(task.first_row, task.end_row):
        row = at(x, token * width + first)
        for index in range(min(GATE_TASK_COLUMNS, width - first)):
            row[index] = top - (top + top) / (np.float32(1) + exp(slope * row[index]))


def scale_queries(
    task: Task, qkv: Floats, stride: int, width: int, scales: Floats, positions: Ints
) -> None:
    for token in range(task.first_row, task.end_row):
        row, scale = at(qkv, token * stride), scales[positions[token]]
        for index in range(width):
            row[index] *= scale


@kernel
def _rotate(source: Pointer, cos: Pointer, pairs: int, half: int, target: Pointer) -> None:
    """Rotate the first `pairs` of a head's pairs, which are `half` apart, and copy the others."""
    sin = at(cos, pairs)
    for low in range(pairs):
        put_kv(target, low, source[low] * cos[low] - source[low + half] * sin[low])
    for low in range(pairs):
        put_kv(target, low + half, source[low + half] * cos[low] + source[low] * sin[low])
    for low in range(pairs, half):
        put_kv(target, low, source[low])
        put_kv(target, low + half, source[low + half])


def rotate_and_store(
    task: Task,
    qkv: Floats,
    stride: int,
    rope: Floats,
    pairs: int,
    positions: Ints,
    slots: Ints,
    keys: Stored,
    values: Stored,
    head_stride: int,
    key_words: int,
    queries: Stored,
    kv_heads: int,
    tokens: int,
    group: int,
    size: int,
) -> None:
    """Apply RoPE and write the KV cache, for the one KV head that is the task's column.

    The queries are written as [KV heads, tokens, query heads per KV head, head size]. If
    `qkv` has nothing but queries, the cache is not written.
    """
    head, heads, half = task.column, kv_heads * group, size // 2
    key, all_keys = pointer_to(keys, task.scratch), pointer_to(np.uint32, keys)
    for token in range(task.first_row, task.end_row):
        row, cos = at(qkv, token * stride), at(rope, positions[token] * 2 * pairs)
        for member in range(group):
            query = at(queries, ((head * tokens + token) * group + member) * size)
            _rotate(at(row, (head * group + member) * size), cos, pairs, half, query)
        if stride == heads * size:
            continue
        page, offset = divmod(slots[token], BLOCK_TOKENS)
        panel = head * head_stride + page
        _rotate(at(row, (heads + head) * size), cos, pairs, half, key)
        words = pointer_to(np.uint32, key)
        for word in range(key_words):
            all_keys[(panel * key_words + word) * LANES + offset] = words[word]
        source = at(row, (heads + kv_heads + head) * size)
        value = at(values, (panel * BLOCK_TOKENS + offset) * padded(size))
        for index in range(size):
            put_kv(value, index, source[index])
