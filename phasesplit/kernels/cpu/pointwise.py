"""The kernels that look at one token at a time: norm, activation and RoPE."""

import numpy as np

from phasesplit.kernels.cpu.cache import copy_rows
from phasesplit.kernels.cpu.jit import Floats, Ints, Pointer, Stored, kernel
from phasesplit.kernels.cpu.primitives import at, exp, put, total_of_squares


@kernel
def add_norm(x: Floats, residual: Floats, weight: Floats, eps: float) -> None:
    """Add x to the residual, and replace x with the sum's norm."""
    tokens, width = x.shape
    gain = at(weight, 0)
    for token in range(tokens):
        row, total = at(x, token * width), at(residual, token * width)
        for index in range(width):
            total[index] += row[index]
        scale = np.float32(1 / np.sqrt(total_of_squares(total, width) / width + eps))
        for index in range(width):
            row[index] = total[index] * scale * gain[index]


@kernel
def norm_slices(x: Floats, gains: Floats, eps: float) -> None:
    slices, size = gains.shape
    for token in range(len(x)):
        for piece in range(slices):
            row, gain = at(x, token * x.shape[1] + piece * size), at(gains, piece * size)
            scale = np.float32(1 / np.sqrt(total_of_squares(row, size) / size + eps))
            for index in range(size):
                row[index] = row[index] * scale * gain[index]


@kernel
def gate(gate_up: Floats, linear: float, cubic: float) -> Floats:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = np.empty((tokens, width), np.float32)
    a, b = np.float32(linear), np.float32(cubic)
    for token in range(tokens):
        gates, up = at(gate_up, 2 * token * width), at(gate_up, (2 * token + 1) * width)
        row = at(out, token * width)
        for index in range(width):
            x = gates[index]
            row[index] = x / (np.float32(1) + exp(-x * (a + b * x * x))) * up[index]
    return out


@kernel
def _rotate(source: Pointer, cos: Pointer, sin: Pointer, pairs: int, target: Pointer) -> None:
    for low in range(pairs):
        put(target, low, source[low] * cos[low] - source[low + pairs] * sin[low])
    for low in range(pairs):
        put(target, low + pairs, source[low + pairs] * cos[low] + source[low] * sin[low])


@kernel
def rotate_and_store(
    qkv: Floats,
    rope: Floats,
    positions: Ints,
    slots: Ints,
    keys: Stored,
    values: Stored,
    queries: Stored,
) -> None:
    """The queries go out as [KV heads, tokens, group, head size], the order attention reads."""
    kv_heads, tokens, group, size = queries.shape
    width, heads, pairs = qkv.shape[1], kv_heads * group, size // 2
    rows = np.empty((tokens, 2 * kv_heads * size), keys.dtype)
    for token in range(tokens):
        cos, sin = at(rope, positions[token] * size), at(rope, positions[token] * size + pairs)
        for head in range(heads):
            query = at(queries, ((head // group * tokens + token) * group + head % group) * size)
            _rotate(at(qkv, token * width + head * size), cos, sin, pairs, query)
        for head in range(kv_heads):
            key = at(rows, (2 * token * kv_heads + head) * size)
            _rotate(at(qkv, token * width + (heads + head) * size), cos, sin, pairs, key)
        source = at(qkv, token * width + (heads + kv_heads) * size)
        value = at(rows, (2 * token + 1) * kv_heads * size)
        for index in range(kv_heads * size):
            put(value, index, source[index])
    copy_rows(keys.view(np.uint32), values.view(np.uint32), slots, rows.view(np.uint32), True)
