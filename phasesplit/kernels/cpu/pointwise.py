"""Kernels that treat each token independently: norms, activations and RoPE."""

from typing import Any

import numpy as np

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu.cache import padded
from phasesplit.kernels.cpu.jit import Floats, Ints, Pointer, Stored, kernel
from phasesplit.kernels.cpu.parallel.launch import Task
from phasesplit.kernels.cpu.primitives import (
    LANES,
    at,
    exp,
    pointer_to,
    put,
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
def _activation(x: Any, linear: Any, cubic: Any) -> Any:
    """x * sigmoid(linear * x + cubic * x ** 3), which covers both SiLU and tanh GELU."""
    return x / (np.float32(1) + exp(-x * (linear + cubic * x * x)))


def activate(task: Task, x: Floats, width: int, linear: float, cubic: float) -> None:
    a, b, rows = np.float32(linear), np.float32(cubic), at(x, task.first_row * width)
    for index in range((task.end_row - task.first_row) * width):
        rows[index] = _activation(rows[index], a, b)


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
            row[index] = _activation(gates[index], a, b) * up[index]


def scale_queries(
    task: Task, qkv: Floats, stride: int, width: int, scales: Floats, positions: Ints
) -> None:
    for token in range(task.first_row, task.end_row):
        row, scale = at(qkv, token * stride), scales[positions[token]]
        for index in range(width):
            row[index] *= scale


@kernel
def _rotate(source: Pointer, cos: Pointer, pairs: int, target: Pointer) -> None:
    sin = at(cos, pairs)
    for low in range(pairs):
        put(target, low, source[low] * cos[low] - source[low + pairs] * sin[low])
    for low in range(pairs):
        put(target, low + pairs, source[low + pairs] * cos[low] + source[low] * sin[low])


def rotate_and_store(
    task: Task,
    qkv: Floats,
    rope: Floats,
    positions: Ints,
    slots: Ints,
    keys: Stored,
    values: Stored,
    blocks: int,
    key_words: int,
    queries: Stored,
    kv_heads: int,
    tokens: int,
    group: int,
    size: int,
) -> None:
    """Apply RoPE and write the KV cache, for the one KV head that is the task's column.

    The queries are written as [KV heads, tokens, query heads per KV head, head size].
    """
    head, heads, pairs = task.column, kv_heads * group, size // 2
    key, all_keys = pointer_to(keys, task.scratch), pointer_to(np.uint32, keys)
    for token in range(task.first_row, task.end_row):
        row, cos = at(qkv, token * (heads + 2 * kv_heads) * size), at(rope, positions[token] * size)
        for member in range(group):
            query = at(queries, ((head * tokens + token) * group + member) * size)
            _rotate(at(row, (head * group + member) * size), cos, pairs, query)
        block, offset = head * blocks + slots[token] // BLOCK_TOKENS, slots[token] % BLOCK_TOKENS
        _rotate(at(row, (heads + head) * size), cos, pairs, key)
        words = pointer_to(np.uint32, key)
        for word in range(key_words):
            all_keys[(block * key_words + word) * LANES + offset] = words[word]
        source = at(row, (heads + kv_heads + head) * size)
        value = at(values, (block * BLOCK_TOKENS + offset) * padded(size))
        for index in range(size):
            put(value, index, source[index])
