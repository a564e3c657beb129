"""Gated DeltaNet's convolution and delta rule. `DeltaNet` in the interface has the state's layout.

A program computes one sequence's tokens for one part of its state. The grid depends only on the
number of sequences, so it can be captured in a CUDA graph. A padding sequence's programs exit.
"""

from __future__ import annotations

import triton
import triton.language as tl

from phasesplit.core.kv.kv_layout import STATE_STRIP_COLUMNS

_STRIP = tl.constexpr(STATE_STRIP_COLUMNS)


@triton.jit
def _load_inputs(
    inputs: tl.tensor,
    history_end: tl.tensor,
    has_history: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Load a sequence's inputs. Those at negative rows come from its history."""
    new = tl.load(inputs + rows * X_STRIDE, mask & (rows >= 0), 0).to(tl.float32)
    return new + tl.load(history_end + rows * CHANNELS, mask & (rows < 0) & has_history, 0)


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    query_starts: tl.tensor,
    state_slots: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """The activation is as in `pointwise.gate`. BLOCK_ROWS must be at least TAPS - 1."""
    sequence = tl.program_id(1)
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    if tokens > 0:
        columns = (tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
        tile, in_bounds = tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None], columns < CHANNELS
        source = tl.load(state_slots + 2 * sequence).to(tl.int64)
        target = tl.load(state_slots + 2 * sequence + 1).to(tl.int64)
        inputs = x + start.to(tl.int64) * X_STRIDE + columns
        history_end = states + source * STATE_STRIDE + (TAPS - 1) * CHANNELS + columns
        for first in range(0, tokens, BLOCK_ROWS):
            rows = first + tile
            mask = in_bounds & (rows < tokens)
            total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
            for tap in tl.static_range(TAPS):
                total += tl.load(weight + tap * CHANNELS + columns, in_bounds, 0) * _load_inputs(
                    inputs, history_end, source >= 0, rows + (tap + 1 - TAPS), mask, X_STRIDE,
                    CHANNELS,
                )  # fmt: skip
            total *= tl.sigmoid(total * (LINEAR + CUBIC * total * total))
            tl.store(out + (start + rows) * CHANNELS + columns, total, mask)
        is_kept = in_bounds & (tile < TAPS - 1)
        kept = _load_inputs(
            inputs, history_end, source >= 0, tokens + 1 - TAPS + tile, is_kept, X_STRIDE, CHANNELS
        )
        tl.debug_barrier()  # The target may be the source, so all loads must finish first.
        tl.store(states + target * STATE_STRIDE + tile * CHANNELS + columns, kept, is_kept)


@triton.jit
def delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    query_starts: tl.tensor,
    state_slots: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    HISTORY_FLOATS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
) -> None:
    """Each program keeps one strip of the state in registers, and takes one token at a time."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = VALUE_HEADS * VALUE_DIM
    strip, sequence = tl.program_id(0), tl.program_id(1)
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    if tokens > 0:
        head = strip * _STRIP // VALUE_DIM
        dims, lanes = tl.arange(0, BLOCK_KEY_DIM)[:, None], tl.arange(0, _STRIP)[None, :]
        in_bounds, columns = dims < KEY_DIM, strip * _STRIP + lanes
        own = states + HISTORY_FLOATS + (strip * KEY_DIM + dims) * _STRIP + lanes
        source = tl.load(state_slots + 2 * sequence).to(tl.int64)
        state = tl.load(own + source * STATE_STRIDE, in_bounds & (source >= 0), 0)
        rate, bias = tl.load(decay_rates + head), tl.load(step_bias + head)
        query_columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims
        # Nothing that is loaded depends on the state, so the loads can run ahead of the arithmetic.
        for index in tl.range(0, tokens, num_stages=3):
            token = start.to(tl.int64) + index
            row = qkv + token * (2 * KEY_WIDTH + WIDTH)
            query = tl.load(row + query_columns, in_bounds, 0).to(tl.float32)
            key = tl.load(row + KEY_WIDTH + query_columns, in_bounds, 0).to(tl.float32)
            value = tl.load(row + 2 * KEY_WIDTH + columns).to(tl.float32)
            own_gates = gates + (token + 1) * GATES_STRIDE - 2 * VALUE_HEADS + head
            beta = tl.sigmoid(tl.load(own_gates).to(tl.float32))
            step = tl.load(own_gates + VALUE_HEADS).to(tl.float32) + bias
            state *= tl.exp(-rate * (tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))))
            state += key * (beta * (value - tl.sum(key * state, 0, keep_dims=True)))
            tl.store(out + token * WIDTH + columns, tl.sum(query * state, 0, keep_dims=True))
        target = tl.load(state_slots + 2 * sequence + 1).to(tl.int64)
        tl.store(own + target * STATE_STRIDE, state, in_bounds)
