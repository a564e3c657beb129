"""Decides what each step computes and who holds which blocks."""

from collections.abc import Iterable
from dataclasses import replace

from phasesplit.core.block_hashes import short_hash
from phasesplit.core.blocks import blocks_for
from phasesplit.core.events import (
    Accepted,
    Ended,
    EndReason,
    Event,
    Job,
    KvReceived,
    Report,
    Token,
    WorkerLoad,
)
from phasesplit.core.fairness import TenantShares
from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_cost import StepCostModel, StepLimits
from phasesplit.engine.scheduling import prefix_cache
from phasesplit.engine.scheduling.batching import plan_step, work_of
from phasesplit.engine.scheduling.block_pool import BlockPool
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step

MAX_SEQUENCES = 256
_MAX_REPORTED_HASHES = 16_384


class Scheduler:
    """A step spends a token budget on whoever is behind.

    That one rule gives continuous batching, chunked prefill and mixed batches. An ended sequence
    keeps its blocks until no step or transfer touches them.
    """

    def __init__(self, total_blocks: int, step_tokens: int, max_sequences: int) -> None:
        self.pool = BlockPool(total_blocks)
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.sequences: dict[int, Sequence] = {}
        """By attempt, oldest first."""
        self.events: list[Event] = []
        self.limits = StepLimits()
        self.cost_model = StepCostModel()
        self._shares = TenantShares()
        self._has_stepped = False

    @property
    def has_report(self) -> bool:
        return bool(self.events) or self._has_stepped

    def admit(self, job: Job) -> Sequence | None:
        """Reserve blocks for the job's tokens at once, or refuse it."""
        sequence = Sequence(job)
        prefix_cache.match_prefix(self.pool, sequence)
        needed_blocks = blocks_for(sequence.num_prefill_tokens) - len(sequence.blocks)
        if needed_blocks > self.pool.free_blocks or len(self.sequences) >= self.max_sequences:
            self._free(sequence, Ended(job.attempt_id, EndReason.NO_CAPACITY))
            return None
        sequence.blocks.extend(self.pool.take(needed_blocks))
        self.sequences[job.attempt_id] = sequence
        self.events.append(Accepted(job.attempt_id))
        return sequence

    def receive_kv(self, sequence: Sequence, first: SampledToken, kv_bytes: int) -> None:
        """Take over a sequence whose KV and first token another worker computed."""
        sequence.awaiting_kv = False
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = sequence.num_prefill_tokens
        prefix_cache.cache_full_blocks(self.pool, sequence)
        self.events.append(KvReceived(sequence.job.attempt_id, kv_bytes))
        self._append(sequence, first)

    def end(self, sequence: Sequence, reason: EndReason, detail: str = "") -> None:
        if not sequence.ended:
            sequence.ended = Ended(sequence.job.attempt_id, reason, detail)
            self._free_if_unused(sequence)

    def begin_transfer(self, sequence: Sequence) -> None:
        sequence.transfers += 1

    def finish_transfer(self, sequence: Sequence) -> None:
        sequence.transfers -= 1
        self._free_if_unused(sequence)

    def plan(self) -> Step:
        """Choose the next step. It may be planned while the one before is still running."""
        for sequence in list(self.sequences.values()):
            if (
                sequence.num_scheduled_tokens < sequence.num_prefill_tokens
                and sequence.num_schedulable_tokens
            ):
                prefix_cache.match_prefix(self.pool, sequence)
            elif sequence.lacks_block and sequence.num_schedulable_tokens:
                self._grow(sequence)
        return plan_step(
            self.sequences.values(), self.step_tokens, self.limits, self.cost_model, self._shares
        )

    def roll_back_unsampled(self, chunk: ScheduledChunk) -> ScheduledChunk:
        """Take back the latest token of a sequence, unsampled, so that a later step computes it.

        Return the empty slice to commit in its place. That keeps the sequence's blocks until the
        step has ended, because the forward pass is already writing to them.
        """
        chunk.sequence.num_scheduled_tokens = chunk.start
        chunk.sequence.num_inflight_tokens -= 1
        return chunk._replace(end=chunk.start, samples=False)

    def commit(self, step: Step, sampled: Iterable[SampledToken], took_s: float | None) -> None:
        """Record a finished step's tokens, one for each slice that samples.

        `took_s` updates the step-time model. It is None for a step on an unusual thread count.
        """
        self._has_stepped = True
        if took_s is not None:
            self.cost_model = self.cost_model.updated(work_of(step), took_s)
        for chunk, token in zip((chunk for chunk in step if chunk.samples), sampled, strict=True):
            chunk.sequence.num_inflight_tokens -= 1
            if not chunk.sequence.ended:
                self._append(chunk.sequence, token)
        for chunk in step:
            chunk.sequence.num_computed_tokens = chunk.end
            prefix_cache.cache_full_blocks(self.pool, chunk.sequence)
            chunk.sequence.steps_in_flight -= 1
            self._free_if_unused(chunk.sequence)

    def report(self) -> Report:
        events, self.events, self._has_stepped = self.events, [], False
        changes = self.pool.changes(_MAX_REPORTED_HASHES)
        gained = [short_hash(block_hash) for block_hash, is_here in changes.items() if is_here]
        lost = [short_hash(block_hash) for block_hash, is_here in changes.items() if not is_here]
        return Report(events, self._load(), self.cost_model, self.pool.cached_blocks, gained, lost)

    def _load(self) -> WorkerLoad:
        live = [sequence for sequence in self.sequences.values() if not sequence.ended]
        lengths = [len(each.token_ids) for each in live if not each.job.prefill_only]
        unbegun = [each for each in live if each.num_computed_tokens < each.num_prefill_tokens]
        num_prefills = [each for each in unbegun if not each.awaiting_kv]
        # Prompts that are about to share their next block count as one.
        spans = {
            s.next_block_hash or s: (s.num_computed_tokens, s.num_prefill_tokens)
            for s in num_prefills
        }.values()
        return WorkerLoad(
            self.pool.used_blocks,
            len(self.sequences),
            len(num_prefills),
            sum(end - start for start, end in spans),
            sum(self.cost_model.prefill_s(*span) for span in spans),
            len(lengths),
            sum(lengths),
            len(lengths) - sum(not each.job.prefill_only for each in unbegun),
        )

    def _append(self, sequence: Sequence, sampled: SampledToken) -> None:
        job = sequence.job
        position = len(sequence.token_ids) - len(job.prompt_ids)
        sequence.token_ids.append(sampled.token_id)
        if sequence.prompt_scores:
            sampled = replace(sampled, prompt_scores=bytes(sequence.prompt_scores))
            sequence.prompt_scores.clear()
        if position == 0 and not job.kv_source:
            sampled = replace(sampled, cached_tokens=sequence.cached_tokens)
        sequence.first_sampled = sequence.first_sampled or sampled
        finish_reason = job.sampling.finish_reason(sampled.token_id, position)
        self.events.append(Token(job.attempt_id, position, sampled, finish_reason))
        # A hand-off lasts until the router cancels it, so its fetch never fails without cause.
        if finish_reason and not job.prefill_only:
            self.end(sequence, EndReason.FINISHED)

    def _grow(self, sequence: Sequence) -> None:
        """Give the sequence one more block, preempting for it if that helps."""
        # A victim frees nothing if others share all its blocks.
        while not (self.pool.free_blocks or sequence.ended) and (victim := self._victim()):
            self.end(victim, EndReason.PREEMPTED)
        if self.pool.free_blocks and not sequence.ended:
            sequence.blocks.extend(self.pool.take(1))

    def _victim(self) -> Sequence | None:
        """The youngest sequence, but never the oldest or one whose KV is on the move."""
        sequences = list(self.sequences.values())
        if any(sequence.ended for sequence in sequences):
            return None  # Its blocks are about to come free.
        for sequence in reversed(sequences[1:]):
            if not sequence.awaiting_kv and not sequence.job.prefill_only:
                return sequence
        return None

    def _free_if_unused(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.steps_in_flight and not sequence.transfers:
            del self.sequences[sequence.job.attempt_id]
            self._free(sequence, sequence.ended)

    def _free(self, sequence: Sequence, ended: Ended) -> None:
        self.pool.release(sequence.blocks)
        # The router counts on a prompt's blocks as soon as it sends the job.
        self.pool.report_again(sequence.block_hashes[sequence.num_hashed_blocks :])
        self.events.append(ended)
