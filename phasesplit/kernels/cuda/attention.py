"""Paged attention in the flash style: a running maximum and sum, and no matrix of scores.

Queries are the first HEADS heads of each row of the merged QKV. The cache is [slots, keys then
values, KV_HEADS, SIZE]. Offsets into it are 64-bit, because one layer can pass 2 ** 31 elements.
"""

from __future__ import annotations

import triton
import triton.language as tl

from phasesplit.core.blocks import BLOCK_TOKENS

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
# Finite, so that a row which has seen no key yet gives 0 and not NaN.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _absorb(
    mixed: tl.tensor,
    total: tl.tensor,
    largest: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    head_keys: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the tokens [start, end) into the running softmax of a tile of queries.

    Without MASKED, the range must be whole tiles that every query sees.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, end, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        if MASKED:
            # Slots past the end may hold NaN, which a weight of zero would not cancel.
            loaded = (tokens < end)[:, None] & (dims < SIZE)
            blocks = tl.load(table + tokens // _BLOCK_TOKENS, tokens < end, 0)
        else:
            loaded = dims < SIZE
            blocks = tl.load(table + tokens // _BLOCK_TOKENS)
        slots = blocks.to(tl.int64) * _BLOCK_TOKENS + tokens % _BLOCK_TOKENS
        rows = head_keys + slots[:, None] * (2 * KV_HEADS * SIZE) + dims
        keys = tl.load(rows, loaded, 0)
        # "ieee" matters only in float32, where the default would round to 10 bits.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores *= SIZE**-0.5 * 1.4426950408889634  # In base 2, which the hardware has.
        if MASKED:
            visible = tokens[None, :] <= horizons[:, None]
            if WINDOW:
                visible &= positions[:, None] - tokens[None, :] < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shrink = tl.exp2(largest - new_largest)
        weights = tl.exp2(scores - new_largest[:, None])
        values = tl.load(rows + KV_HEADS * SIZE, loaded, 0)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee"
        )
        total = total * shrink + tl.sum(weights, 1)
        largest = new_largest
    return mixed, total, largest


# These vary from step to step, and Triton would compile again for each kind of value.
@triton.jit(do_not_specialize=["table_width", "first_sequence"])
def prefill(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    all_horizons: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    first_sequence: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A program takes one head of one tile of one sequence's new tokens."""
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    # The last tiles have the most keys, so they start first.
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_ROWS
    query_start = tl.load(query_starts + sequence)
    new_tokens = tl.load(query_starts + sequence + 1) - query_start
    if first_row < new_tokens:
        length = tl.load(context_lengths + sequence)
        first_position = length - new_tokens + first_row
        positions = first_position + tl.arange(0, BLOCK_ROWS)
        rows = query_start + first_row + tl.arange(0, BLOCK_ROWS)
        horizons = tl.load(all_horizons + rows, positions < length, 0)
        rows = rows.to(tl.int64)[:, None]
        dims = tl.arange(0, BLOCK_SIZE)[None, :]
        inside = (positions < length)[:, None] & (dims < SIZE)
        queries = tl.load(qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * SIZE + dims, inside, 0)
        head_keys = cache + head // (HEADS // KV_HEADS) * SIZE
        table = block_tables + sequence * table_width
        mixed = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
        total = tl.zeros((BLOCK_ROWS,), tl.float32)
        largest = tl.full((BLOCK_ROWS,), _NO_SCORE, tl.float32)
        if WINDOW:
            masked_from = tl.maximum(first_position - WINDOW + 1, 0)
        else:
            masked_from = first_position // BLOCK_KEYS * BLOCK_KEYS
            mixed, total, largest = _absorb(
                mixed, total, largest, queries, positions, horizons, head_keys, table,
                0, masked_from, KV_HEADS, SIZE, WINDOW, BLOCK_KEYS, False,
            )  # fmt: skip
        end = tl.max(horizons) + 1
        mixed, total, largest = _absorb(
            mixed, total, largest, queries, positions, horizons, head_keys, table,
            masked_from, end, KV_HEADS, SIZE, WINDOW, BLOCK_KEYS, True,
        )  # fmt: skip
        total = tl.maximum(total, 0.5)  # Changes only the rows past the end, which may be 0.
        tl.store(out + (rows * HEADS + head) * SIZE + dims, mixed / total[:, None], inside)


@triton.jit(do_not_specialize=["table_width"])
def decode(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A program takes one share of one KV head's context, for all the query heads of its group.

    `out` is [sequences, HEADS, shares, SIZE]. The shares follow each sequence's own length, so the
    grid does not, and a CUDA graph can hold it. With one share, `log_totals` is None.
    """
    kv_head, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence = tl.program_id(2)
    length = tl.load(context_lengths + sequence)
    oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    share_tokens = tl.cdiv(length - oldest, shares * BLOCK_KEYS) * BLOCK_KEYS
    start = oldest + share * share_tokens
    members = tl.arange(0, BLOCK_ROWS)
    heads = kv_head * (HEADS // KV_HEADS) + members
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (members < HEADS // KV_HEADS)[:, None] & (dims < SIZE)
    own_qkv = qkv + sequence * (HEADS + 2 * KV_HEADS) * SIZE
    positions = tl.zeros((BLOCK_ROWS,), tl.int32) + length - 1
    mixed, total, largest = _absorb(
        tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32),
        tl.zeros((BLOCK_ROWS,), tl.float32),
        tl.full((BLOCK_ROWS,), _NO_SCORE, tl.float32),
        tl.load(own_qkv + heads[:, None] * SIZE + dims, inside, 0),
        positions,
        positions,
        cache + kv_head * SIZE,
        block_tables + sequence * table_width,
        start,
        tl.minimum(start + share_tokens, length),
        KV_HEADS, SIZE, WINDOW, BLOCK_KEYS, True,
    )  # fmt: skip
    # The largest weight is 1, so this changes only an empty share, whose score keeps it out.
    total = tl.maximum(total, 0.5)
    rows = (sequence * HEADS + heads) * shares + share
    tl.store(out + rows[:, None] * SIZE + dims, mixed / total[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + rows, largest + tl.log2(total), members < HEADS // KV_HEADS)


@triton.jit(do_not_specialize=["shares"])
def join_shares(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_SHARES: tl.constexpr,
) -> None:
    """Average the shares of one head of one sequence, each by its part of the softmax's sum."""
    row = tl.program_id(0)
    used = tl.arange(0, BLOCK_SHARES) < shares
    sources = row * shares + tl.arange(0, BLOCK_SHARES)
    dims = tl.arange(0, BLOCK_SIZE)
    logs = tl.load(log_totals + sources, used, _NO_SCORE)
    weights = tl.exp2(logs - tl.max(logs))
    inside = used[:, None] & (dims < SIZE)[None, :]
    values = tl.load(parts + sources[:, None] * SIZE + dims[None, :], inside, 0)
    joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * SIZE + dims, joined, dims < SIZE)
