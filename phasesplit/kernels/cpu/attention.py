"""Paged attention, computed over segments of the context, as in FlashAttention.

A segment is a fixed range of 256 positions. For one query head of one token, each segment yields a
*partial*: the weighted sum of its values (not yet normalized), its maximum score, and the sum of
its softmax weights. Partials are always merged in order of position.

In prefill, one task walks all the segments and merges as it goes. In decode, each segment is a
separate task, called a split (as in FlashDecoding), and `merge_splits` merges them with the same
arithmetic. So threads can share one long context, and prefill and decode stay bit-identical.
"""

import numpy as np
from numba import types

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu import amx, fp8_kv
from phasesplit.kernels.cpu.cache import padded
from phasesplit.kernels.cpu.jit import Floats, Ints, Pointer, Stored, kernel
from phasesplit.kernels.cpu.parallel.launch import Task
from phasesplit.kernels.cpu.primitives import (
    EXP_RUN,
    LANES,
    at,
    depths_in_word,
    exp,
    exp_run,
    pointer_to,
    reduce_max,
    reduce_sum,
)
from phasesplit.kernels.cpu.tile import (
    TILE_ROWS,
    PagedKeysProduct,
    PagedValuesProduct,
    PanelProduct,
    as_function,
)

SEGMENT_TOKENS = 256
_SEGMENT_BLOCKS = SEGMENT_TOKENS // BLOCK_TOKENS
MAX_SPLIT_SEGMENTS = 512
"""The most splits in one step, which bounds the memory for partials. Later contexts run whole."""
_TASK_TOKENS = 48
"""The most query tokens in one prefill task."""
_MAX_TILE_ROWS = max(TILE_ROWS, amx.TILE_ROWS)
_WIDENING_ROWS = 4 * TILE_ROWS
"""With at least this many rows, widen a segment's values and FP8 keys once, not once per tile."""
# Exponentials are computed EXP_RUN at a time, and may write past the end of a row of scores. This
# padding allows for that, and also avoids a power-of-two stride.
_SCORES_STRIDE = SEGMENT_TOKENS + EXP_RUN

# The columns of a work item. _SPLIT is its index in the buffer of partials, or -1 if it is not
# split.
_FIRST_TOKEN, _END_TOKEN, _TABLE, _SEGMENT, _SPLIT, _WORK_FIELDS = range(6)
# The columns of a merge: a decode token, and the range of its splits.
_TOKEN, _FIRST_SPLIT, _END_SPLIT, _MERGE_FIELDS = range(4)
# A partial's last two floats, as offsets from its end.
_MAX_SCORE, _WEIGHT_SUM = -2, -1

_multiply_keys = as_function(
    lambda stored: fp8_kv.Fp8KeysProduct if stored == types.uint8 else PagedKeysProduct
)
_multiply_values = as_function(
    lambda stored: fp8_kv.Fp8ValuesProduct if stored == types.uint8 else PagedValuesProduct
)
_multiply_panels = as_function(lambda _: PanelProduct)


@kernel
def plan(
    query_starts: Ints, last_visible_positions: Ints, block_tables: Ints
) -> tuple[Ints, Ints, Ints]:
    """Divide a step's attention into tasks. Return (work items, merges, flat block tables)."""
    sequences, width = block_tables.shape
    max_items = sequences + len(last_visible_positions) // _TASK_TOKENS + MAX_SPLIT_SEGMENTS
    # A task prefetches for the next item, so there is a spare item, and tables are padded.
    work = np.zeros((max_items + 1, _WORK_FIELDS), np.int32)
    merges = np.empty((sequences, _MERGE_FIELDS), np.int32)
    tables = np.zeros(block_tables.size + 2 * _SEGMENT_BLOCKS, np.int32)
    items = merged = splits = 0
    for sequence in range(sequences):
        for block in range(width):
            tables[sequence * width + block] = block_tables[sequence, block]
        first, end = query_starts[sequence], query_starts[sequence + 1]
        segments = last_visible_positions[first] // SEGMENT_TOKENS + 1 if end - first == 1 else 1
        is_split = 1 < segments <= MAX_SPLIT_SEGMENTS - splits
        for part in range(segments if is_split else -(-(end - first) // _TASK_TOKENS)):
            item, token = work[items], first if is_split else first + part * _TASK_TOKENS
            item[_FIRST_TOKEN], item[_END_TOKEN] = token, min(token + _TASK_TOKENS, end)
            item[_TABLE] = sequence * width
            item[_SEGMENT], item[_SPLIT] = (part, splits + part) if is_split else (0, -1)
            items += 1
        if is_split:
            merge = merges[merged]
            merge[_TOKEN], merge[_FIRST_SPLIT], merge[_END_SPLIT] = first, splits, splits + segments
            merged += 1
            splits += segments
    return work[:items], merges[:merged], tables


@kernel
def partial_floats(size: int) -> int:
    """The length of a partial: a padded head, and one more vector for the maximum and the sum."""
    return padded(size) + LANES


def scratch_floats(group: int, size: int) -> int:
    """Room for scores, partials, and one segment's widened keys and values with their table."""
    partials = (_MAX_TILE_ROWS + _TASK_TOKENS * group) * partial_floats(size)
    widened = 2 * SEGMENT_TOKENS * padded(size) + _SEGMENT_BLOCKS
    return _MAX_TILE_ROWS * _SCORES_STRIDE + partials + widened


def attend(
    task: Task,
    work: Ints,
    queries: Stored,
    keys: Stored,
    values: Stored,
    head_stride: int,
    positions: Ints,
    last_visible_positions: Ints,
    tables: Ints,
    window: int,
    sinks: Floats,
    splits: Floats,
    out: Floats,
    kv_heads: int,
    tokens: int,
    group: int,
    size: int,
    use_amx: bool,
) -> None:
    """Compute one work item for one KV head. A row is one query head of one token."""
    item, head = at(work, task.first_row * _WORK_FIELDS), task.column
    first_token, end_token, split = item[_FIRST_TOKEN], item[_END_TOKEN], item[_SPLIT]
    rows, stride, value_size = (end_token - first_token) * group, partial_floats(size), padded(size)
    scale = np.float32(1 / np.sqrt(size))
    scores = task.scratch
    wide_values = at(scores, _MAX_TILE_ROWS * _SCORES_STRIDE)
    partials = at(wide_values, SEGMENT_TOKENS * value_size)
    merged = at(partials, _MAX_TILE_ROWS * stride)
    # For FP8 only: a segment's keys in the queries' dtype, and for AMX its values in bfloat16, with
    # a block table for both.
    wide_table = pointer_to(np.int32, at(merged, _TASK_TOKENS * group * stride))
    wide_keys = pointer_to(queries, at(wide_table, _SEGMENT_BLOCKS))
    bf16_values = pointer_to(np.uint16, at(wide_keys, SEGMENT_TOKENS * size))
    if split >= 0:
        merged = at(splits, (split * kv_heads + head) * group * stride)
    for row in range(rows):
        merged[(row + 1) * stride + _WEIGHT_SUM] = 0

    # Prefetching: the values while reading the keys, and the next task's keys while reading values.
    next_item = item if head + 1 < kv_heads else at(item, _WORK_FIELDS)
    next_keys = at(keys, (head + 1) % kv_heads * head_stride * BLOCK_TOKENS * size)
    next_table = at(tables, next_item[_TABLE] + next_item[_SEGMENT] * _SEGMENT_BLOCKS)
    keys = at(keys, head * head_stride * BLOCK_TOKENS * size)
    values = at(values, head * head_stride * BLOCK_TOKENS * value_size)
    queries = at(queries, (head * tokens + first_token) * group * size)
    widens_values = rows >= _WIDENING_ROWS and not use_amx
    is_fp8 = depths_in_word(keys) == fp8_kv.DEPTHS_IN_WORD
    widens_keys = is_fp8 and (rows >= _WIDENING_ROWS or depths_in_word(queries) > 1)
    for block in range(_SEGMENT_BLOCKS if is_fp8 and use_amx else 0):
        wide_table[block] = block
    max_tile_rows, configured_rows = amx.TILE_ROWS if use_amx else TILE_ROWS, 0

    oldest, end = (
        _window_start(positions[first_token], window),
        last_visible_positions[end_token - 1] + 1,
    )
    if split >= 0:
        oldest = max(oldest, item[_SEGMENT] * SEGMENT_TOKENS)
        end = min(end, (item[_SEGMENT] + 1) * SEGMENT_TOKENS)
    # AMX sums 32 tokens at a time, and a token must fall in the same group in every batch.
    origin = oldest - oldest % (amx.TILE_DEPTH if use_amx else BLOCK_TOKENS)
    while origin < end:
        # Below, positions are relative to `origin`, the start of this segment's visible part.
        segment_length = min(SEGMENT_TOKENS - origin % SEGMENT_TOKENS, end - origin)
        table = at(tables, item[_TABLE] + origin // BLOCK_TOKENS)
        blocks = -(-segment_length // BLOCK_TOKENS)
        if widens_keys:
            fp8_kv.widen_keys(keys, table, blocks, size, wide_keys, values)
        if widens_values:
            _widen_values(values, table, segment_length, value_size, wide_values)
        amx_keys, amx_values = pointer_to(np.uint16, keys), pointer_to(np.uint16, values)
        amx_table = table
        if is_fp8 and use_amx:
            fp8_kv.widen_value_rows(values, table, blocks, size, bf16_values)
            amx_keys, amx_values = pointer_to(np.uint16, wide_keys), bf16_values
            amx_table = wide_table
        is_packed = False
        for first_row in range(0, rows, max_tile_rows):
            tile_rows = min(max_tile_rows, rows - first_row)
            last_token = first_token + (first_row + tile_rows - 1) // group
            length = min(segment_length, last_visible_positions[last_token] + 1 - origin)
            if length <= 0:
                continue
            tile_queries, key_blocks = at(queries, first_row * size), -(-length // BLOCK_TOKENS)
            if use_amx:
                if tile_rows != configured_rows:
                    amx.configure(configured_rows := tile_rows)
                amx.multiply_keys(
                    scores, _SCORES_STRIDE, tile_queries, size, amx_keys, amx_table, key_blocks,
                    amx_values, not is_packed,
                )  # fmt: skip
            elif widens_keys:
                steps = size // depths_in_word(wide_keys)
                _multiply_panels(
                    scores, _SCORES_STRIDE, tile_queries, size, tile_rows, wide_keys, key_blocks,
                    steps, steps,
                )  # fmt: skip
            else:
                _multiply_keys(
                    scores, _SCORES_STRIDE, tile_queries, size, tile_rows, keys, key_blocks,
                    size // depths_in_word(keys), (table, values, table),
                )  # fmt: skip
            for row in range(tile_rows):
                token = first_token + (first_row + row) // group
                start = min(max(_window_start(positions[token], window) - origin, 0), length)
                stop = max(min(last_visible_positions[token] + 1 - origin, length), start)
                row_scores = at(scores, row * _SCORES_STRIDE)
                partial_end = at(partials, (row + 1) * stride)
                _softmax_weights(row_scores, start, stop, length, scale, partial_end)
            if use_amx:
                pairs = pointer_to(np.uint16, wide_values)
                if not is_packed:
                    amx.pack_values(
                        amx_values, amx_table, segment_length, size, pairs, SEGMENT_TOKENS,
                        next_keys, next_table,
                    )  # fmt: skip
                    is_packed = True
                _multiply_values_amx(partials, stride, scores, tile_rows, pairs, size, length)
            elif widens_values:
                _multiply_panels(
                    partials, stride, scores, _SCORES_STRIDE, tile_rows, wide_values,
                    value_size // LANES, length, SEGMENT_TOKENS,
                )  # fmt: skip
            else:
                _multiply_values(
                    partials, stride, scores, _SCORES_STRIDE, tile_rows, values,
                    value_size // LANES, length, (table, next_keys, next_table),
                )  # fmt: skip
            for row in range(tile_rows):
                target = at(merged, (first_row + row) * stride)
                _merge(target, at(partials, row * stride), stride, scale)
        origin += segment_length
    for row in range(rows if split < 0 else 0):
        token, member = first_token + row // group, row % group
        target = at(out, ((token * kv_heads + head) * group + member) * size)
        _normalize(at(merged, row * stride), size, scale, sinks[head * group + member], target)


def merge_splits(
    task: Task,
    merges: Ints,
    sinks: Floats,
    splits: Floats,
    out: Floats,
    kv_heads: int,
    group: int,
    size: int,
) -> None:
    """Merge the splits of one decode token for one KV head, and write its output."""
    merge, heads = at(merges, task.first_row * _MERGE_FIELDS), kv_heads * group
    stride, scale = partial_floats(size), np.float32(1 / np.sqrt(size))
    for head in range(task.column * group, (task.column + 1) * group):
        merged = at(splits, (merge[_FIRST_SPLIT] * heads + head) * stride)
        for split in range(merge[_FIRST_SPLIT] + 1, merge[_END_SPLIT]):
            _merge(merged, at(splits, (split * heads + head) * stride), stride, scale)
        _normalize(merged, size, scale, sinks[head], at(out, (merge[_TOKEN] * heads + head) * size))


@kernel
def _window_start(position: int, window: int) -> int:
    """The first position that a token at `position` attends to."""
    return max(position + 1 - window, 0) if window else 0


@kernel
def _widen_values(values: Pointer, table: Pointer, length: int, size: int, out: Pointer) -> None:
    """Write a float32 panel of [SEGMENT_TOKENS, 16] for each 16 of a head's dimensions."""
    for token in range(length):
        slot = table[token // BLOCK_TOKENS] * BLOCK_TOKENS + token % BLOCK_TOKENS
        for first in range(0, size, LANES):
            target = at(out, first * SEGMENT_TOKENS + token * LANES)
            fp8_kv.widen_kv_vector(at(values, slot * size + first), target)


@kernel
def _multiply_values_amx(
    out: Pointer, stride: int, scores: Pointer, rows: int, pairs: Pointer, size: int, length: int
) -> None:
    """Round each row of weights to bfloat16 in place, and multiply them by packed values."""
    depth, weights = length + -length % amx.TILE_DEPTH, pointer_to(np.uint16, scores)
    for row in range(rows):
        source, target = at(scores, row * _SCORES_STRIDE), at(weights, 2 * row * _SCORES_STRIDE)
        for index in range(length, depth):
            source[index] = 0
        for first in range(0, depth, amx.TILE_DEPTH):
            amx.round_to_bfloat16(at(source, first), at(target, first))
    for first in range(0, size, amx.COLUMNS):
        strip = at(pairs, first * SEGMENT_TOKENS)
        amx.multiply(at(out, first), stride, weights, 2 * _SCORES_STRIDE, strip, depth, strip, 0)


@kernel
def _softmax_weights(
    scores: Pointer, start: int, stop: int, length: int, scale: np.float32, partial_end: Pointer
) -> None:
    """Replace scores with exp((score - max) * scale), and with 0 outside [start, stop).

    The maximum and the sum of the weights go in the last two floats before `partial_end`.
    """
    seen, count = at(scores, start), stop - start
    largest = reduce_max(seen, count)
    # Whole runs are faster than a scalar tail. What they overwrite past `stop` is zeroed or unused.
    for index in range(0, count, EXP_RUN):
        exp_run(at(seen, index), largest, scale)
    for index in range(start):
        scores[index] = 0
    for index in range(stop, length):
        scores[index] = 0
    partial_end[_MAX_SCORE], partial_end[_WEIGHT_SUM] = largest, reduce_sum(seen, count)


@kernel
def _merge(merged: Pointer, partial: Pointer, floats: int, scale: np.float32) -> None:
    """Merge `partial` into `merged`, as in online softmax. A weight sum of 0 marks an empty one."""
    largest, total = floats + _MAX_SCORE, floats + _WEIGHT_SUM
    if partial[total] == 0:
        return
    if merged[total] == 0:
        for index in range(floats):
            merged[index] = partial[index]
        return
    top = max(merged[largest], partial[largest])
    old, new = exp((merged[largest] - top) * scale), exp((partial[largest] - top) * scale)
    for index in range(floats - LANES):
        merged[index] = merged[index] * old + partial[index] * new
    merged[largest], merged[total] = top, merged[total] * old + partial[total] * new


@kernel
def _normalize(
    merged: Pointer, size: int, scale: np.float32, sink: np.float32, out: Pointer
) -> None:
    """Divide by the sum of the weights, with the sink's. A sink of -inf leaves it unchanged."""
    end = at(merged, partial_floats(size))
    total = end[_WEIGHT_SUM] + exp(sink - end[_MAX_SCORE] * scale)
    for index in range(size):
        out[index] = merged[index] / total
