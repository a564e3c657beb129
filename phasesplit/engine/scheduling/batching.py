"""Fills one step: first the streams, then as much of the prompts as the limits allow."""

import math
from collections.abc import Collection

from phasesplit.core.fairness import Shares, rank
from phasesplit.core.step_cost import Pace, StepRules, Work
from phasesplit.engine.scheduling.sequence import Sequence, Slice, Step


def plan_step(
    sequences: Collection[Sequence], step_tokens: int, rules: StepRules, pace: Pace, shares: Shares
) -> Step:
    ready = (each for each in sequences if not (each.lacks_block or each.waits_for_image))
    behind = [(each, each.tokens_behind) for each in ready]
    streams = [sequence for sequence, tokens in behind if tokens == 1]
    prompts = [sequence for sequence, tokens in behind if tokens > 1]
    step = [_take(sequence, 1) for sequence in streams[:step_tokens]]
    shares.set_waiting({sequence.job.tenant for sequence in prompts})
    if not prompts:
        return step
    left_tokens = min(step_tokens - len(step), rules.prompt_tokens)
    decode_s = pace.decode_s(len(step), sum(piece.end for piece in step))
    is_awaited = any(each.is_streaming for each in sequences)
    limit_s, spent_s = rules.token_gap_s if is_awaited else rules.prompt_step_s, 0.0
    begun = {each.next_key for each in sequences if not (each.ended or each.is_between_blocks)}
    prompts.sort(key=lambda sequence: _order(sequence, shares))
    for sequence in prompts:
        if sequence.can_adopt and sequence.next_key in begun:
            continue  # Another is computing the same block.
        tokens = min(sequence.tokens_behind, left_tokens)
        if limit_s < math.inf:
            room_s = max(0.0, pace.prompt_room_s(limit_s, decode_s) - spent_s)
            fitting = pace.prompt_tokens_within(sequence.computed_tokens, room_s)
            tokens = min(tokens, fitting if spent_s else max(1, fitting))
        if tokens <= 0 or not (tokens := _around_images(sequence, tokens, is_first=not spent_s)):
            break
        step.append(piece := _take(sequence, tokens))
        begun.add(sequence.next_key)
        left_tokens -= tokens
        spent_s += pace.prompt_s(piece.start, piece.end)
        if not piece.samples:
            break
        limit_s = min(limit_s, rules.token_gap_s)  # Its first token now waits for the step.
    for piece in step:
        shares.charge(piece.sequence.job.tenant, piece.end - piece.start)
    return step


def work_of(step: Step) -> Work:
    stream_lengths = [piece.end for piece in step if piece.end - piece.start == 1]
    chunks = [(piece.start, piece.end) for piece in step if piece.end - piece.start > 1]
    tokens = sum(end - start for start, end in chunks)
    pairs = sum(end**2 - start**2 for start, end in chunks) / 2
    return Work(1, tokens, pairs, len(stream_lengths), sum(stream_lengths))


def _around_images(sequence: Sequence, tokens: int, is_first: bool) -> int:
    """Stop before a tile that is not encoded, or that must stay whole and does not fit."""
    start = sequence.computed_tokens
    for tile in sequence.tiles_between(start, start + tokens):
        if tile not in sequence.embeddings:
            return tile.span.start - start
    if tile_cut := sequence.tile_cut_at(start + tokens):
        # One that is larger than the budget overruns it, or it would never be computed.
        overruns = is_first and tile_cut.span.start == start
        return len(tile_cut.span) if overruns else tile_cut.span.start - start
    return tokens


def _order(sequence: Sequence, shares: Shares) -> tuple[float, float]:
    job = sequence.job
    served_tokens = job.turn if job.turn == -math.inf else shares.served_tokens[job.tenant]
    return served_tokens, rank(job.turn, sequence.tokens_behind)


def _take(sequence: Sequence, tokens: int) -> Slice:
    start, end = sequence.computed_tokens, sequence.computed_tokens + tokens
    piece = Slice(sequence, start, end, end == sequence.length, sequence.unknown_tokens > 0)
    sequence.computed_tokens = end
    sequence.unknown_tokens += piece.samples
    sequence.steps_in_flight += 1
    return piece
