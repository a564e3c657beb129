"""Chunked prefill: gives every decoding sequence one token, then fills the step with prefills."""

import math
from collections.abc import Collection

from phasesplit.core.step_cost import StepCostModel, StepLimits, StepWork
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step

_PREFILL_DIVISOR = 8
"""Decodes leave one part in this many of the token budget for prefills, if any are waiting."""
_EFFICIENT_STEP_RATIO = 10
"""A step this many times as long as its fixed cost would gain little from being longer."""


def plan_step(
    sequences: Collection[Sequence],
    step_tokens: int,
    limits: StepLimits,
    cost_model: StepCostModel,
) -> Step:
    ready = [
        each
        for each in sequences
        if each.num_schedulable_tokens and not (each.lacks_block or each.waits_for_image)
    ]
    prefills = [each for each in ready if each.is_prefilling and not each.waits_for_state]
    decodes = [each for each in ready if not each.is_prefilling]
    max_decodes = step_tokens - (max(1, step_tokens // _PREFILL_DIVISOR) if prefills else 0)
    step: Step = []
    spare_tokens = max(0, max_decodes - len(decodes))
    for sequence in _take_turns(decodes, max_decodes):
        # A decode has one token, unless a recurrent state must catch up after a rejected draft.
        extra_tokens = min(sequence.length - sequence.num_scheduled_tokens - 1, spare_tokens)
        step.append(_schedule(sequence, 1 + extra_tokens))
        spare_tokens -= extra_tokens
    if not prefills:
        return step
    left_tokens = min(step_tokens - sum(c.end - c.start for c in step), limits.prefill_tokens)
    decode_s = cost_model.decode_s(len(step), sum(chunk.end for chunk in step))
    has_streams = any(each.is_streaming for each in sequences)
    limit_s, spent_s = limits.itl_s if has_streams else limits.prefill_step_s, 0.0
    in_progress = {s.next_block_hash for s in sequences if not (s.ended or s.is_at_block_boundary)}
    # Shortest first. The router keeps that fair, by choosing when to send each job.
    for sequence in sorted(prefills, key=lambda each: each.num_schedulable_tokens):
        if sequence.can_match_prefix and sequence.next_block_hash in in_progress:
            continue  # Another sequence is computing the same block, so wait for a cache hit.
        tokens = min(sequence.num_schedulable_tokens, left_tokens, _tokens_to_next_save(sequence))
        if limit_s < math.inf:
            room_s = max(0.0, cost_model.prefill_budget_s(limit_s, decode_s) - spent_s)
            fitting = cost_model.prefill_tokens_within(sequence.num_scheduled_tokens, room_s)
            tokens = min(tokens, fitting if spent_s else max(1, fitting))
        if tokens <= 0 or not (tokens := _fit_to_tiles(sequence, tokens, is_first=not spent_s)):
            break
        step.append(chunk := _schedule(sequence, tokens))
        in_progress.add(sequence.next_block_hash)
        left_tokens -= tokens
        spent_s += cost_model.prefill_s(chunk.start, chunk.end)
        if chunk.end in sequence.state_save_positions:
            continue
        if not chunk.samples:
            break
        # Further chunks delay this sequence's first token, so add them only while that is cheap.
        limit_s = min(limit_s, max(limits.itl_s, cost_model.step_s * _EFFICIENT_STEP_RATIO))
    return step


def work_of(step: Step) -> StepWork:
    tokens, pairs, decodes, context_tokens = 0, 0.0, 0, 0
    for chunk in step:
        start, end = chunk.start, chunk.end
        if chunk.is_prefill:
            tokens += end - start
            pairs += (end**2 - start**2) / 2
        else:
            decodes += max(1, end - start)
            pairs += max(0, end - start - 1) * end
            context_tokens += end
    return StepWork(1, tokens, pairs, decodes, context_tokens)


def _take_turns(decodes: list[Sequence], count: int) -> list[Sequence]:
    """Choose up to `count` sequences. If they do not all fit, those that have waited longest go."""
    if len(decodes) > count:
        decodes.sort(key=lambda sequence: -sequence.skipped_steps)
        for index, sequence in enumerate(decodes):
            sequence.skipped_steps = sequence.skipped_steps + 1 if index >= count else 0
    return decodes[:count]


def _tokens_to_next_save(sequence: Sequence) -> int:
    """A recurrent state can be saved only between two chunks."""
    start, ends = sequence.num_scheduled_tokens, sequence.state_save_positions
    return min((end for end in ends if end > start), default=sequence.length) - start


def _fit_to_tiles(sequence: Sequence, tokens: int, is_first: bool) -> int:
    """Shorten a chunk to end before a tile that is not encoded yet, or that it would cut in two."""
    start = sequence.num_scheduled_tokens
    for tile in sequence.tiles_between(start, start + tokens):
        if tile not in sequence.embeddings:
            return tile.span.start - start
    if tile_cut := sequence.tile_cut_at(start + tokens):
        # A tile that is larger than the budget must overrun it, or it would never be computed.
        overruns = is_first and tile_cut.span.start == start
        return len(tile_cut.span) if overruns else tile_cut.span.start - start
    return tokens


def _schedule(sequence: Sequence, tokens: int) -> ScheduledChunk:
    start, end = sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + tokens
    samples, follows_step = end == sequence.length, sequence.num_inflight_tokens > 0
    chunk = ScheduledChunk(sequence, start, end, sequence.is_prefilling, samples, follows_step)
    sequence.num_scheduled_tokens = end
    sequence.num_inflight_tokens += samples
    sequence.steps_in_flight += 1
    return chunk
