"""Paged FlashAttention in Triton, with one kernel for prefill and one for decode.

The queries are the first HEADS of the ROW_HEADS heads in each row of `qkv`. The cache is [slots,
2 (keys, values), KV_HEADS, HEAD_DIM]. Offsets into it are 64-bit, because one layer can exceed
2 ** 31 elements. BLOCK_* parameters are Triton tile sizes, and are unrelated to KV blocks. A
cache of bytes is FP8, and is decoded to the queries' dtype before each product.

Each program finds its own part of the batch from the sequence lengths on the device. So the grid
depends only on upper bounds, and can be captured in a CUDA graph. Programs with no work exit.

`sinks` is None, or has a score for each head. The running softmax then starts with that score.
"""

from __future__ import annotations

import triton
import triton.language as tl

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.kernels.cuda.fp8 import decode_fp8

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
# Finite, so that a row which has seen no key yet gives 0 and not NaN.
_MIN_SCORE = tl.constexpr(-1e30)
# Scores are in base 2, because exp2 is faster than exp.
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_kv(sources: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    stored = tl.load(sources, mask, 0)
    return decode_fp8(stored, dtype) if stored.dtype == tl.uint8 else stored


@triton.jit
def _online_softmax(
    acc: tl.tensor,
    exp_sum: tl.tensor,
    max_score: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    last_visible_positions: tl.tensor,
    head_keys: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the tokens [start, end) into the running softmax of a tile of queries.

    Without MASKED, the range must be whole tiles of keys that every query attends to.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, end, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        if MASKED:
            # Slots past the end may hold NaN, which a weight of zero would not cancel.
            loaded = (tokens < end)[:, None] & (dims < HEAD_DIM)
            blocks = tl.load(table + tokens // _BLOCK_TOKENS, tokens < end, 0)
        else:
            loaded = dims < HEAD_DIM
            blocks = tl.load(table + tokens // _BLOCK_TOKENS)
        slots = blocks.to(tl.int64) * _BLOCK_TOKENS + tokens % _BLOCK_TOKENS
        rows = head_keys + slots[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims
        keys = _load_kv(rows, loaded, queries.dtype)
        # "ieee" matters only in float32, where the default would round to 10 bits.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores *= HEAD_DIM**-0.5 * _LOG2_E
        if MASKED:
            visible = tokens[None, :] <= last_visible_positions[:, None]
            if WINDOW:
                visible &= positions[:, None] - tokens[None, :] < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        values = _load_kv(rows + KV_HEADS * HEAD_DIM, loaded, queries.dtype)
        acc = tl.dot(
            weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
        )
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        max_score = new_max
    return acc, exp_sum, max_score


@triton.jit
def find_owner(counts: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Sequence `s` owns `counts[s]` items. Return an item's owner, and its index in that owner.

    An item past the last has the owner `len(counts)`.
    """
    is_before = tl.cumsum(counts) <= item
    return tl.sum(is_before.to(tl.int32)), item - tl.sum(tl.where(is_before, counts, 0))


# These arguments vary between steps. Specializing on their values would cause recompilation.
@triton.jit(
    do_not_specialize=["table_width", "first_sequence", "sequences"],
    do_not_specialize_on_alignment=["block_tables"],
)
def prefill(
    qkv: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    all_last_visible: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    first_sequence: tl.tensor,
    sequences: tl.tensor,
    ROW_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
) -> None:
    """Each program computes one head for one tile of one sequence's query tokens."""
    head, indices = tl.program_id(0), tl.arange(0, BLOCK_SEQUENCES)
    starts = query_starts + first_sequence + indices
    counts = tl.load(starts + 1, indices < sequences, 0) - tl.load(starts, indices < sequences, 0)
    # The last tiles have the most keys, so they start first.
    item = tl.num_programs(1) - 1 - tl.program_id(1)
    owner, tile = find_owner((counts + BLOCK_ROWS - 1) // BLOCK_ROWS, item)
    if owner < sequences:
        sequence, first_row = first_sequence + owner, tile * BLOCK_ROWS
        query_start = tl.load(query_starts + sequence)
        new_tokens = tl.load(query_starts + sequence + 1) - query_start
        length = tl.load(context_lengths + sequence)
        first_position = length - new_tokens + first_row
        positions = first_position + tl.arange(0, BLOCK_ROWS)
        rows = query_start + first_row + tl.arange(0, BLOCK_ROWS)
        last_visible_positions = tl.load(all_last_visible + rows, positions < length, 0)
        rows = rows.to(tl.int64)[:, None]
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        mask = (positions < length)[:, None] & (dims < HEAD_DIM)
        queries = tl.load(qkv + (rows * ROW_HEADS + head) * HEAD_DIM + dims, mask, 0)
        head_keys = cache + head // (HEADS // KV_HEADS) * HEAD_DIM
        table = block_tables + sequence * table_width
        acc = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
        exp_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
        max_score = tl.full((BLOCK_ROWS,), _MIN_SCORE, tl.float32)
        if sinks is not None:
            exp_sum += 1
            max_score = tl.maximum(max_score, tl.load(sinks + head) * _LOG2_E)
        if WINDOW:
            masked_from = tl.maximum(first_position - WINDOW + 1, 0)
        else:
            masked_from = first_position // BLOCK_KEYS * BLOCK_KEYS
            acc, exp_sum, max_score = _online_softmax(
                acc, exp_sum, max_score, queries, positions, last_visible_positions, head_keys,
                table, 0, masked_from, KV_HEADS, HEAD_DIM, WINDOW, BLOCK_KEYS, False,
            )  # fmt: skip
        end = tl.max(last_visible_positions) + 1
        acc, exp_sum, max_score = _online_softmax(
            acc, exp_sum, max_score, queries, positions, last_visible_positions, head_keys, table,
            masked_from, end, KV_HEADS, HEAD_DIM, WINDOW, BLOCK_KEYS, True,
        )  # fmt: skip
        # Avoid dividing by 0 in padding rows. A real row's sum is at least 1.
        exp_sum = tl.maximum(exp_sum, 0.5)
        tl.store(out + (rows * HEADS + head) * HEAD_DIM + dims, acc / exp_sum[:, None], mask)


@triton.jit(
    do_not_specialize=["table_width", "sequences"], do_not_specialize_on_alignment=["block_tables"]
)
def decode(
    qkv: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    finished_splits: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    sequences: tl.tensor,
    ROW_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    MIN_SPLIT_TOKENS: tl.constexpr,
) -> None:
    """Each program computes one split of one KV head's context, for all its query heads.

    The grid has a program for each sequence, and some spare ones. Contexts are split in proportion
    to their lengths, so one long context among short ones gets most of the spare programs. The
    last split to finish merges them all. `finished_splits` counts them, and is zero between calls.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item, indices = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_SEQUENCES)
    # Padding sequences come last and have no query.
    is_real = indices < tl.load(query_starts + sequences)
    spans = tl.load(context_lengths + indices, indices < sequences, 0)
    spans = tl.where(is_real, tl.minimum(spans, WINDOW) if WINDOW else spans, 0)
    tokens_per_split = tl.cdiv(tl.sum(spans), tl.num_programs(1) - sequences)
    tokens_per_split = tl.maximum(tokens_per_split, MIN_SPLIT_TOKENS)
    all_splits = tl.where(
        is_real, tl.maximum((spans + tokens_per_split // 2) // tokens_per_split, 1), 0
    )
    sequence, split = find_owner(all_splits, item)
    splits = tl.sum(tl.where(indices == sequence, all_splits, 0))
    length = tl.load(context_lengths + sequence, sequence < sequences, 0)
    if sequence < sequences:
        oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
        split_tokens = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
        start = oldest + split * split_tokens
        members = tl.arange(0, BLOCK_ROWS)
        heads = kv_head * GROUP + members
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        mask = (members < GROUP)[:, None] & (dims < HEAD_DIM)
        own_qkv = qkv + sequence * ROW_HEADS * HEAD_DIM
        positions = tl.zeros((BLOCK_ROWS,), tl.int32) + length - 1
        exp_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
        max_score = tl.full((BLOCK_ROWS,), _MIN_SCORE, tl.float32)
        if sinks is not None:
            has_sink = (members < GROUP) & (split == 0)
            exp_sum = has_sink.to(tl.float32)
            max_score = tl.load(sinks + heads, has_sink, _MIN_SCORE) * _LOG2_E
        acc, exp_sum, max_score = _online_softmax(
            tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32),
            exp_sum,
            max_score,
            tl.load(own_qkv + heads[:, None] * HEAD_DIM + dims, mask, 0),
            positions,
            positions,
            cache + kv_head * HEAD_DIM,
            block_tables + sequence * table_width,
            start,
            tl.minimum(start + split_tokens, length),
            KV_HEADS, HEAD_DIM, WINDOW, BLOCK_KEYS, True,
        )  # fmt: skip
        # Avoid dividing by 0 in an empty split. Any other split's sum is at least 1.
        exp_sum = tl.maximum(exp_sum, 0.5)
        acc /= exp_sum[:, None]
        if splits == 1:
            tl.store(out + (sequence * HEADS + heads[:, None]) * HEAD_DIM + dims, acc, mask)
        else:
            rows = item * HEADS + heads
            tl.store(partials + rows[:, None] * HEAD_DIM + dims, acc, mask)
            tl.store(log_sums + rows, max_score + tl.log2(exp_sum), members < GROUP)
            tl.debug_barrier()  # All stores must finish before the counter is incremented.
            counter = finished_splits + sequence * KV_HEADS + kv_head
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                first_row = (item - split) * HEADS + kv_head * GROUP
                _merge_splits(
                    partials + first_row * HEAD_DIM,
                    log_sums + first_row,
                    out + (sequence * HEADS + kv_head * GROUP) * HEAD_DIM,
                    splits, HEADS, GROUP, HEAD_DIM, BLOCK_GROUP, BLOCK_DIM,
                )  # fmt: skip


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Average the splits of one group of heads, each weighted by its part of the softmax's sum."""
    BLOCK_SPLITS: tl.constexpr = (4096 + BLOCK_GROUP * BLOCK_DIM - 1) // (BLOCK_GROUP * BLOCK_DIM)
    members = tl.arange(0, BLOCK_GROUP)[None, :, None]
    dims = tl.arange(0, BLOCK_DIM)[None, None, :]
    acc = tl.zeros((1, BLOCK_GROUP, BLOCK_DIM), tl.float32)
    exp_sum = tl.zeros((1, BLOCK_GROUP, 1), tl.float32)
    max_score = tl.full((1, BLOCK_GROUP, 1), _MIN_SCORE, tl.float32)
    for first in range(0, splits, BLOCK_SPLITS):
        indices = first + tl.arange(0, BLOCK_SPLITS)[:, None, None]
        rows, used = indices * HEADS + members, (indices < splits) & (members < GROUP)
        # Other multiprocessors wrote these, so the loads bypass the L1 cache.
        logs = tl.load(log_sums + rows, used, _MIN_SCORE, cache_modifier=".cg")
        values = tl.load(
            partials + rows * HEAD_DIM + dims, used & (dims < HEAD_DIM), 0, cache_modifier=".cg"
        )
        new_max = tl.maximum(max_score, tl.max(logs, 0, keep_dims=True))
        rescale, weights = tl.exp2(max_score - new_max), tl.exp2(logs - new_max)
        acc = acc * rescale + tl.sum(values * weights, 0, keep_dims=True)
        exp_sum = exp_sum * rescale + tl.sum(weights, 0, keep_dims=True)
        max_score = new_max
    tl.store(out + members * HEAD_DIM + dims, acc / exp_sum, (members < GROUP) & (dims < HEAD_DIM))
