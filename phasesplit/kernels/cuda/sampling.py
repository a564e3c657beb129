"""Batched sampling in two kernels: one for penalties and grammar masks, one to pick tokens."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

# In float32, a token this far below the best, in units of the temperature, has probability zero.
_LOWEST_SCORE = tl.constexpr(-88.0)


def penalize_and_mask(
    logits: Tensor,
    penalties: Tensor,
    indices: Tensor,
    last_ids: Tensor,
    token_counts: Tensor,
    masks: Tensor,
) -> Tensor:
    """Return float32 logits with penalties applied, and with tokens outside a mask at -inf.

    A row of `penalties` is (repetition, frequency, presence). A row of `indices` is (its row of
    `token_counts`, its row of `masks`, whether its last token was generated), with -1 for no row.
    A mask has a bit for each token. A token's count is twice the times it was generated, plus 1 if
    it is in the prompt. The last token is counted here, because the host may not know it yet.
    """
    (rows, vocabulary), block = logits.shape, 2048
    out = torch.empty_like(logits, dtype=torch.float32)
    _penalize_and_mask[rows, triton.cdiv(vocabulary, block)](
        logits, out, penalties, indices, last_ids, token_counts, masks, masks.shape[1],
        vocabulary, block,
    )  # fmt: skip
    return out


def choose(logits: Tensor, parameters: Tensor) -> Tensor:
    """Sample a token for each row, by inverting its cumulative distribution.

    A row of `parameters` is (temperature or 0 for greedy, top-k or 0, top-p, min-p, a uniform
    random number).
    """
    rows, vocabulary = logits.shape
    token_ids = logits.new_empty(rows, dtype=torch.int64)
    _choose[(rows,)](logits, parameters, token_ids, vocabulary, BLOCK=8192, num_warps=32)
    return token_ids


@triton.jit(do_not_specialize=["mask_bytes"])
def _penalize_and_mask(
    logits: tl.tensor,
    out: tl.tensor,
    penalties: tl.tensor,
    indices: tl.tensor,
    last_ids: tl.tensor,
    token_counts: tl.tensor,
    masks: tl.tensor,
    mask_bytes: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program handles BLOCK tokens of one row."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = tokens < VOCABULARY
    values = tl.load(logits + row * VOCABULARY + tokens, in_bounds, 0).to(tl.float32)
    counts_row = tl.load(indices + 3 * row).to(tl.int64)
    if counts_row >= 0:
        own_counts = token_counts + counts_row * VOCABULARY + tokens
        counts = tl.load(own_counts, in_bounds, 0)
        is_last = tokens == tl.load(last_ids + row)
        with_last = tl.where(tl.load(indices + 3 * row + 2) != 0, counts + 2, counts | 1)
        counts = tl.where(is_last, with_last, counts)
        tl.store(own_counts, counts, is_last)
        repetition = tl.load(penalties + 3 * row)
        penalized = tl.where(values > 0, values / repetition, values * repetition)
        values = tl.where(counts > 0, penalized, values)
        values -= (counts >> 1).to(tl.float32) * tl.load(penalties + 3 * row + 1)
        values -= tl.where(counts > 1, tl.load(penalties + 3 * row + 2), 0.0)
    mask_row = tl.load(indices + 3 * row + 1).to(tl.int64)
    if mask_row >= 0:
        bits = tl.load(masks + mask_row * mask_bytes + tokens // 8, tokens // 8 < mask_bytes, 0)
        values = tl.where((bits.to(tl.int32) >> (tokens % 8)) & 1 == 1, values, float("-inf"))
    tl.store(out + row * VOCABULARY + tokens, values, in_bounds)


@triton.jit
def _scores(
    logits: tl.tensor,
    first: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """(logit - best logit) / temperature, for BLOCK tokens from `first`."""
    tokens = first + tl.arange(0, BLOCK)
    values = tl.load(logits + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    return (values - best) * scale


@triton.jit
def _mass(
    logits: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The sum of exp(score) over the tokens that score at least `cutoff`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        scores = _scores(logits, first, best, scale, VOCABULARY, BLOCK)
        sums += tl.where(scores >= cutoff, tl.exp(scores), 0.0)
    return tl.sum(sums)


@triton.jit
def _find_cutoff(
    logits: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest score cutoff, at least `low`, that keeps `wanted` tokens (or mass).

    Bisection avoids a sort. Each bound snaps to the nearest actual score, so the search takes about
    10 passes instead of 32.
    """
    high = tl.zeros_like(low)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        kept = tl.zeros((BLOCK,), tl.float32)
        lowest_kept = tl.zeros((BLOCK,), tl.float32)
        highest_dropped = tl.full((BLOCK,), float("-inf"), tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            scores = _scores(logits, first, best, scale, VOCABULARY, BLOCK)
            is_kept = scores >= middle
            kept += tl.where(is_kept, tl.exp(scores) if BY_MASS else 1.0, 0.0)
            lowest_kept = tl.where(is_kept, tl.minimum(lowest_kept, scores), lowest_kept)
            is_higher = (scores < middle) & (scores > highest_dropped)
            highest_dropped = tl.where(is_higher, scores, highest_dropped)
        if tl.sum(kept) >= wanted:
            low = tl.min(lowest_kept)
        else:
            high = tl.max(highest_dropped)
    return low


@triton.jit
def _choose(
    logits: tl.tensor,
    parameters: tl.tensor,
    token_ids: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program samples one row."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    parameters += row * 5
    lanes = tl.arange(0, BLOCK)
    largest = tl.full((BLOCK,), float("-inf"), tl.float32)
    largest_at = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        values = _scores(logits, first, 0.0, 1.0, VOCABULARY, BLOCK)
        largest_at = tl.where(values > largest, first + lanes, largest_at)
        largest = tl.where(values > largest, values, largest)
    best = tl.max(largest)
    token = tl.min(tl.where(largest == best, largest_at, VOCABULARY))
    temperature = tl.load(parameters)
    if temperature > 0:
        scale = 1 / temperature
        top_k = tl.load(parameters + 1)
        top_p = tl.load(parameters + 2)
        min_p = tl.load(parameters + 3)
        cutoff = tl.zeros_like(best) + _LOWEST_SCORE
        if top_k > 0:
            cutoff = _find_cutoff(logits, best, scale, cutoff, top_k, False, VOCABULARY, BLOCK)
        if top_p < 1:
            wanted = top_p * _mass(logits, best, scale, cutoff, VOCABULARY, BLOCK)
            cutoff = _find_cutoff(logits, best, scale, cutoff, wanted, True, VOCABULARY, BLOCK)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, tl.log(min_p))
        # Find the block of tokens that holds the target, and then the token within that block.
        target = tl.load(parameters + 4) * _mass(logits, best, scale, cutoff, VOCABULARY, BLOCK)
        chosen_first, left = 0, target
        for first in range(0, VOCABULARY, BLOCK):
            scores = _scores(logits, first, best, scale, VOCABULARY, BLOCK)
            block_mass = tl.sum(tl.where(scores >= cutoff, tl.exp(scores), 0.0))
            if (target >= 0) & (block_mass > 0):
                chosen_first, left = first, target
            target -= block_mass
        scores = _scores(logits, chosen_first, best, scale, VOCABULARY, BLOCK)
        weights = tl.where(scores >= cutoff, tl.exp(scores), 0.0)
        # The last kept token that starts at or before the target. Whatever the rounding, it is
        # never a token that was filtered out.
        starts = tl.cumsum(weights) - weights
        lane = tl.max(tl.where((weights > 0) & (starts <= left), lanes, -1))
        token = tl.where(lane >= 0, chosen_first + lane, token)
    tl.store(token_ids + row, token)
