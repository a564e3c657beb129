"""Decides what each step computes and who holds which blocks."""

from collections.abc import Iterable
from dataclasses import replace

from phasesplit.core.block_hashes import tag_of
from phasesplit.core.blocks import blocks_for
from phasesplit.core.events import (
    Accepted,
    Ended,
    EndReason,
    Event,
    Job,
    KvReceived,
    Load,
    Report,
    Token,
)
from phasesplit.core.fairness import Shares
from phasesplit.core.sampling import Sampled
from phasesplit.core.step_cost import Pace, StepRules
from phasesplit.engine.scheduling import prefix_cache
from phasesplit.engine.scheduling.batching import plan_step, work_of
from phasesplit.engine.scheduling.block_pool import BlockPool
from phasesplit.engine.scheduling.sequence import Sequence, Slice, Step

MAX_SEQUENCES = 256
_MAX_REPORTED_KEYS = 16_384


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
        self.rules = StepRules()
        self.pace = Pace()
        self._shares = Shares()
        self._has_stepped = False

    @property
    def has_news(self) -> bool:
        return bool(self.events) or self._has_stepped

    def admit(self, job: Job) -> Sequence | None:
        """Reserve blocks for the job's tokens at once, or refuse it."""
        sequence = Sequence(job)
        prefix_cache.adopt(self.pool, sequence)
        needed_blocks = blocks_for(sequence.known_tokens) - len(sequence.blocks)
        if needed_blocks > self.pool.free_blocks or len(self.sequences) >= self.max_sequences:
            self._let_go(sequence, Ended(job.attempt_id, EndReason.REFUSED))
            return None
        sequence.blocks.extend(self.pool.take(needed_blocks))
        self.sequences[job.attempt_id] = sequence
        self.events.append(Accepted(job.attempt_id))
        return sequence

    def receive_kv(self, sequence: Sequence, first: Sampled, kv_bytes: int) -> None:
        """Take over a sequence whose KV and first token another worker computed."""
        sequence.awaiting_kv = False
        sequence.computed_tokens = sequence.stored_tokens = sequence.known_tokens
        prefix_cache.publish(self.pool, sequence)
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
            if sequence.computed_tokens < sequence.known_tokens and sequence.tokens_behind:
                prefix_cache.adopt(self.pool, sequence)
            elif sequence.lacks_block and sequence.tokens_behind:
                self._grow(sequence)
        return plan_step(
            self.sequences.values(), self.step_tokens, self.rules, self.pace, self._shares
        )

    def roll_back_unsampled(self, piece: Slice) -> Slice:
        """Take back the latest token of a sequence, unsampled, so that a later step computes it.

        Return the empty slice to commit in its place. That keeps the sequence's blocks until the
        step has ended, because the forward pass is already writing to them.
        """
        piece.sequence.computed_tokens = piece.start
        piece.sequence.unknown_tokens -= 1
        return piece._replace(end=piece.start, samples=False)

    def commit(self, step: Step, sampled: Iterable[Sampled], took_s: float | None) -> None:
        """Record a finished step's tokens, one for each slice that samples.

        `took_s` updates the step-time model. It is None for a step on an unusual thread count.
        """
        self._has_stepped = True
        if took_s is not None:
            self.pace = self.pace.corrected(work_of(step), took_s)
        for piece, token in zip((piece for piece in step if piece.samples), sampled, strict=True):
            piece.sequence.unknown_tokens -= 1
            if not piece.sequence.ended:
                self._append(piece.sequence, token)
        for piece in step:
            piece.sequence.stored_tokens = piece.end
            prefix_cache.publish(self.pool, piece.sequence)
            piece.sequence.steps_in_flight -= 1
            self._free_if_unused(piece.sequence)

    def report(self) -> Report:
        events, self.events, self._has_stepped = self.events, [], False
        changes = self.pool.changes(_MAX_REPORTED_KEYS)
        gained = [tag_of(key) for key, is_here in changes.items() if is_here]
        lost = [tag_of(key) for key, is_here in changes.items() if not is_here]
        return Report(events, self._load(), self.pace, self.pool.cached_blocks, gained, lost)

    def _load(self) -> Load:
        live = [sequence for sequence in self.sequences.values() if not sequence.ended]
        lengths = [len(each.token_ids) for each in live if not each.job.hands_off]
        unbegun = [each for each in live if each.stored_tokens < each.known_tokens]
        prompts = [each for each in unbegun if not each.awaiting_kv]
        # Prompts that are about to share their next block count as one.
        spans = {s.next_key or s: (s.stored_tokens, s.known_tokens) for s in prompts}.values()
        return Load(
            self.pool.used_blocks,
            len(self.sequences),
            len(prompts),
            sum(end - start for start, end in spans),
            sum(self.pace.prompt_s(*span) for span in spans),
            len(lengths),
            sum(lengths),
            len(lengths) - sum(not each.job.hands_off for each in unbegun),
        )

    def _append(self, sequence: Sequence, sampled: Sampled) -> None:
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
        if finish_reason and not job.hands_off:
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
            if not sequence.awaiting_kv and not sequence.job.hands_off:
                return sequence
        return None

    def _free_if_unused(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.steps_in_flight and not sequence.transfers:
            del self.sequences[sequence.job.attempt_id]
            self._let_go(sequence, sequence.ended)

    def _let_go(self, sequence: Sequence, ended: Ended) -> None:
        self.pool.release(sequence.blocks)
        # The router counts on a prompt's blocks as soon as it sends the job.
        self.pool.report_again(sequence.keys[sequence.settled_blocks :])
        self.events.append(ended)
