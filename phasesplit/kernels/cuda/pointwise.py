"""Kernels that treat each token independently: norms, activations and RoPE."""

from __future__ import annotations

import triton
import triton.language as tl

from phasesplit.kernels.cuda.fp8 import encode_fp8


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add x to the residual, and replace x with the sum's RMSNorm. One program per token."""
    columns = tl.arange(0, BLOCK)
    in_bounds = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + offsets, in_bounds, 0).to(tl.float32)
    total += tl.load(residual + offsets, in_bounds, 0).to(tl.float32)
    tl.store(residual + offsets, total, in_bounds)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(x + offsets, total * scale * tl.load(weight + columns, in_bounds, 0), in_bounds)


@triton.jit
def norm_slices(
    x: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """RMS-normalize slices of x in place. One program per slice of each token."""
    in_bounds = tl.arange(0, BLOCK) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    own = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(own, in_bounds, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(own, values * scale * tl.load(gains + columns, in_bounds, 0), in_bounds)


@triton.jit
def gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """out = activation(gate) * up, where activation(x) = x * sigmoid(LINEAR x + CUBIC x^3).

    A LIMIT other than 0 selects `ClampedSwiglu`.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = columns < WIDTH
    x = tl.load(gate_up + 2 * token * WIDTH + columns, in_bounds, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + columns, in_bounds, 0).to(tl.float32)
    if LIMIT > 0:
        x, up = tl.minimum(x, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
    tl.store(
        out + token * WIDTH + columns, x * tl.sigmoid(x * (LINEAR + CUBIC * x * x)) * up, in_bounds
    )


@triton.jit(do_not_specialize=["first_column"])
def gate_columns(
    gates: tl.tensor,
    x: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
) -> None:
    """Replace gates with activation(gates) * columns of x. The activation is as in `gate`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, in_bounds = gates + token * WIDTH + columns, columns < WIDTH
    g = tl.load(own, in_bounds, 0).to(tl.float32)
    factors = tl.load(x + token * X_STRIDE + first_column + columns, in_bounds, 0).to(tl.float32)
    tl.store(own, g * tl.sigmoid(g * (LINEAR + CUBIC * g * g)) * factors, in_bounds)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, in_bounds = x + token * WIDTH + columns, columns < WIDTH
    g = tl.load(gates + token * GATES_WIDTH + columns % GATES_WIDTH, in_bounds, 0).to(tl.float32)
    tl.store(own, tl.load(own, in_bounds, 0).to(tl.float32) * tl.sigmoid(g), in_bounds)


@triton.jit
def add(
    x: tl.tensor, y: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, in_bounds = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    total = tl.load(x + offsets, in_bounds, 0).to(tl.float32)
    total += tl.load(y + offsets, in_bounds, 0).to(tl.float32)
    tl.store(x + offsets, total * scale, in_bounds)


@triton.jit
def scale_queries(
    qkv: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, scale = qkv + token * STRIDE + columns, tl.load(scales + tl.load(positions + token))
    tl.store(own, tl.load(own, columns < WIDTH, 0).to(tl.float32) * scale, columns < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROTATED_PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Apply RoPE to queries in place, and write rotated keys and plain values to the cache.

    Each program handles BLOCK_HEADS heads of one token. With no KV_HEADS, nothing is stored.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    in_bounds = (heads < HEADS + 2 * KV_HEADS) & (pairs < PAIRS)
    angles = rope + tl.load(positions + token).to(tl.int64) * (2 * ROTATED_PAIRS) + pairs
    cos = tl.load(angles, pairs < ROTATED_PAIRS, 1)
    sin = tl.load(angles + ROTATED_PAIRS, pairs < ROTATED_PAIRS, 0)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * (2 * PAIRS) + pairs
    low = tl.load(source, in_bounds, 0).to(tl.float32)
    high = tl.load(source + PAIRS, in_bounds, 0).to(tl.float32)
    is_value = heads >= HEADS + KV_HEADS
    new_low = tl.where(is_value, low, low * cos - high * sin)
    new_high = tl.where(is_value, high, high * cos + low * sin)
    tl.store(source, new_low, in_bounds & (heads < HEADS))
    tl.store(source + PAIRS, new_high, in_bounds & (heads < HEADS))
    slot = tl.load(slots + token).to(tl.int64)
    target = cache + (slot * (2 * KV_HEADS) + heads - HEADS) * (2 * PAIRS) + pairs
    if cache.dtype.element_ty == tl.uint8:
        new_low, new_high = encode_fp8(new_low), encode_fp8(new_high)
    tl.store(target, new_low, in_bounds & (heads >= HEADS))
    tl.store(target + PAIRS, new_high, in_bounds & (heads >= HEADS))
