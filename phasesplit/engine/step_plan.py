"""Fills one step: first the streams, then as much of the prompts as the limits allow."""

import math
from collections.abc import Collection

from phasesplit.core.blocks import blocks_for
from phasesplit.core.pace import PROMPT_PATIENCE, Pace, StepRules, Work
from phasesplit.engine.sequence import Sequence, Slice, Step


def plan_step(
    sequences: Collection[Sequence], step_tokens: int, rules: StepRules, pace: Pace
) -> Step:
    ready = [
        sequence
        for sequence in sequences
        if sequence.tokens_behind and blocks_for(sequence.length) <= len(sequence.blocks)
    ]
    prompts = [sequence for sequence in ready if sequence.tokens_behind > 1]
    step = [_take(each, 1) for each in [s for s in ready if s.tokens_behind == 1][:step_tokens]]
    if not prompts:
        return step
    left_tokens = min(step_tokens - len(step), rules.prompt_tokens)
    decode_s = pace.decode_s(len(step), sum(piece.end for piece in step))
    limit_s, spent_s = _limit_s(sequences, rules), 0.0
    begun = {each.next_key for each in sequences if not (each.ended or each.is_between_blocks)}
    prompts.sort(key=lambda each: each.job.turn + PROMPT_PATIENCE * each.tokens_behind)
    for sequence in prompts:
        if sequence.can_adopt and sequence.next_key in begun:
            continue  # Another is computing the same block.
        tokens = min(sequence.tokens_behind, left_tokens)
        if limit_s < math.inf:
            room_s = max(0.0, pace.prompt_room_s(limit_s, decode_s) - spent_s)
            fitting = pace.prompt_tokens_within(sequence.computed_tokens, room_s)
            tokens = min(tokens, fitting if spent_s else max(1, fitting))
        if not tokens:
            break
        step.append(piece := _take(sequence, tokens))
        begun.add(sequence.next_key)
        left_tokens -= tokens
        spent_s += pace.prompt_s(piece.start, piece.end)
        if not piece.samples:
            break
        limit_s = min(limit_s, rules.token_gap_s)  # Its first token now waits for the step.
    return step


def work_of(step: Step) -> Work:
    stream_lengths = [piece.end for piece in step if piece.end - piece.start == 1]
    chunks = [(piece.start, piece.end) for piece in step if piece.end - piece.start > 1]
    tokens = sum(end - start for start, end in chunks)
    pairs = sum(end**2 - start**2 for start, end in chunks) / 2
    return Work(1, tokens, pairs, len(stream_lengths), sum(stream_lengths))


def _limit_s(sequences: Collection[Sequence], rules: StepRules) -> float:
    if any(each.awaiting_kv and not each.ended for each in sequences):
        # A stream that arrives during a step waits for that one, and then for its own.
        return rules.token_gap_s / 2
    return (
        rules.token_gap_s if any(each.is_streaming for each in sequences) else rules.prompt_step_s
    )


def _take(sequence: Sequence, tokens: int) -> Slice:
    start, end = sequence.computed_tokens, sequence.computed_tokens + tokens
    piece = Slice(sequence, start, end, end == sequence.length, sequence.unknown_tokens > 0)
    sequence.computed_tokens = end
    sequence.unknown_tokens += piece.samples
    sequence.steps_in_flight += 1
    return piece
