"""Fills one step: first the streams, then as much of the prompts as the limits allow."""

import math
from collections.abc import Collection

from phasesplit.core.fairness import TenantShares, priority
from phasesplit.core.step_cost import StepCostModel, StepLimits, StepWork
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step


def plan_step(
    sequences: Collection[Sequence],
    step_tokens: int,
    limits: StepLimits,
    cost_model: StepCostModel,
    shares: TenantShares,
) -> Step:
    ready = (each for each in sequences if not (each.lacks_block or each.waits_for_image))
    behind = [(each, each.num_schedulable_tokens) for each in ready]
    streams = [sequence for sequence, tokens in behind if tokens == 1]
    prompts = [sequence for sequence, tokens in behind if tokens > 1]
    step = [_take(sequence, 1) for sequence in streams[:step_tokens]]
    shares.set_waiting({sequence.job.tenant for sequence in prompts})
    if not prompts:
        return step
    left_tokens = min(step_tokens - len(step), limits.prefill_tokens)
    decode_s = cost_model.decode_s(len(step), sum(chunk.end for chunk in step))
    is_awaited = any(each.is_streaming for each in sequences)
    limit_s, spent_s = limits.itl_s if is_awaited else limits.prefill_step_s, 0.0
    begun = {
        each.next_block_hash for each in sequences if not (each.ended or each.is_at_block_boundary)
    }
    prompts.sort(key=lambda sequence: _order(sequence, shares))
    for sequence in prompts:
        if sequence.can_match_prefix and sequence.next_block_hash in begun:
            continue  # Another is computing the same block.
        tokens = min(sequence.num_schedulable_tokens, left_tokens)
        if limit_s < math.inf:
            room_s = max(0.0, cost_model.prefill_budget_s(limit_s, decode_s) - spent_s)
            fitting = cost_model.prefill_tokens_within(sequence.num_scheduled_tokens, room_s)
            tokens = min(tokens, fitting if spent_s else max(1, fitting))
        if tokens <= 0 or not (tokens := _around_images(sequence, tokens, is_first=not spent_s)):
            break
        step.append(chunk := _take(sequence, tokens))
        begun.add(sequence.next_block_hash)
        left_tokens -= tokens
        spent_s += cost_model.prefill_s(chunk.start, chunk.end)
        if not chunk.samples:
            break
        limit_s = min(limit_s, limits.itl_s)  # Its first token now waits for the step.
    for chunk in step:
        shares.charge(chunk.sequence.job.tenant, chunk.end - chunk.start)
    return step


def work_of(step: Step) -> StepWork:
    stream_lengths = [chunk.end for chunk in step if chunk.end - chunk.start == 1]
    chunks = [(chunk.start, chunk.end) for chunk in step if chunk.end - chunk.start > 1]
    tokens = sum(end - start for start, end in chunks)
    pairs = sum(end**2 - start**2 for start, end in chunks) / 2
    return StepWork(1, tokens, pairs, len(stream_lengths), sum(stream_lengths))


def _around_images(sequence: Sequence, tokens: int, is_first: bool) -> int:
    """Stop before a tile that is not encoded, or that must stay whole and does not fit."""
    start = sequence.num_scheduled_tokens
    for tile in sequence.tiles_between(start, start + tokens):
        if tile not in sequence.embeddings:
            return tile.span.start - start
    if tile_cut := sequence.tile_cut_at(start + tokens):
        # One that is larger than the budget overruns it, or it would never be computed.
        overruns = is_first and tile_cut.span.start == start
        return len(tile_cut.span) if overruns else tile_cut.span.start - start
    return tokens


def _order(sequence: Sequence, shares: TenantShares) -> tuple[float, float]:
    job = sequence.job
    served_tokens = (
        job.virtual_time if job.virtual_time == -math.inf else shares.served_tokens[job.tenant]
    )
    return served_tokens, priority(job.virtual_time, sequence.num_schedulable_tokens)


def _take(sequence: Sequence, tokens: int) -> ScheduledChunk:
    start, end = sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + tokens
    chunk = ScheduledChunk(
        sequence, start, end, end == sequence.length, sequence.num_inflight_tokens > 0
    )
    sequence.num_scheduled_tokens = end
    sequence.num_inflight_tokens += chunk.samples
    sequence.steps_in_flight += 1
    return chunk
