"""Decides what each step computes and who holds which blocks."""

from collections.abc import Iterable
from dataclasses import replace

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
)
from phasesplit.core.sampling import Sampled
from phasesplit.engine.block_pool import BlockPool
from phasesplit.engine.sequence import Sequence, Slice, Step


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

    def admit(self, job: Job) -> Sequence | None:
        """Reserve blocks for the job's tokens at once, or refuse it."""
        needed_blocks = blocks_for(len(job.prompt_ids) + len(job.generated_ids))
        if needed_blocks > self.pool.free_blocks or len(self.sequences) >= self.max_sequences:
            self.events.append(Ended(job.attempt_id, EndReason.REFUSED))
            return None
        sequence = Sequence(job, self.pool.take(needed_blocks), awaiting_kv=bool(job.kv_source))
        self.sequences[job.attempt_id] = sequence
        self.events.append(Accepted(job.attempt_id))
        return sequence

    def receive_kv(self, sequence: Sequence, first: Sampled, kv_bytes: int) -> None:
        """Take over a sequence whose KV and first token another worker computed."""
        sequence.awaiting_kv = False
        sequence.computed_tokens = sequence.known_tokens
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
            self._grow(sequence)
        ready = [
            sequence
            for sequence in self.sequences.values()
            if sequence.tokens_behind and blocks_for(sequence.length) <= len(sequence.blocks)
        ]
        # Running streams go before prompts. The sort is stable, so age decides the rest.
        ready.sort(key=lambda sequence: sequence.tokens_behind > 1)
        step, budget = [], self.step_tokens
        for sequence in ready:
            if not budget:
                break
            start = sequence.computed_tokens
            end = min(sequence.length, start + budget)
            samples = end == sequence.length
            step.append(Slice(sequence, start, end, samples, sequence.unknown_tokens > 0))
            budget -= end - start
            sequence.computed_tokens = end
            sequence.unknown_tokens += samples
            sequence.steps_in_flight += 1
        return step

    def commit(self, step: Step, sampled: Iterable[Sampled]) -> None:
        """Record a finished step's tokens, one for each slice that samples."""
        for piece, token in zip((piece for piece in step if piece.samples), sampled, strict=True):
            piece.sequence.unknown_tokens -= 1
            if not piece.sequence.ended:
                self._append(piece.sequence, token)
        for piece in step:
            piece.sequence.steps_in_flight -= 1
            self._free_if_unused(piece.sequence)

    def report(self) -> Report:
        events, self.events = self.events, []
        return Report(events, self.pool.used_blocks, len(self.sequences))

    def _append(self, sequence: Sequence, sampled: Sampled) -> None:
        job = sequence.job
        position = len(sequence.token_ids) - len(job.prompt_ids)
        sequence.token_ids.append(sampled.token_id)
        if sequence.prompt_scores:
            sampled = replace(sampled, prompt_scores=bytes(sequence.prompt_scores))
            sequence.prompt_scores.clear()
        sequence.first_sampled = sequence.first_sampled or sampled
        finish_reason = job.sampling.finish_reason(sampled.token_id, position)
        self.events.append(Token(job.attempt_id, position, sampled, finish_reason))
        # A hand-off lasts until the router cancels it, so its fetch never fails without cause.
        if finish_reason and not job.hands_off:
            self.end(sequence, EndReason.FINISHED)

    def _grow(self, sequence: Sequence) -> None:
        """Give the sequence one more block if it needs one, preempting for it if that helps."""
        if not sequence.tokens_behind or blocks_for(sequence.length) <= len(sequence.blocks):
            return
        if not self.pool.free_blocks and (victim := self._victim()):
            self.end(victim, EndReason.PREEMPTED)
        if self.pool.free_blocks and not sequence.ended:
            sequence.blocks += self.pool.take(1)

    def _victim(self) -> Sequence | None:
        """The youngest sequence, but never the oldest or one whose KV is on the move."""
        sequences = list(self.sequences.values())
        if any(sequence.ended for sequence in sequences):
            return None  # Its blocks are about to come free.
        for sequence in reversed(sequences[1:]):
            if not sequence.awaiting_kv and not sequence.job.hands_off:
                return sequence
        return None

    def _free_if_unused(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.steps_in_flight and not sequence.transfers:
            del self.sequences[sequence.job.attempt_id]
            self.pool.release(sequence.blocks)
            self.events.append(sequence.ended)
