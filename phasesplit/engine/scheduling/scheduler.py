"""A worker's scheduler: admits jobs, plans each step, and allocates and frees KV blocks."""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice, zip_longest

from phasesplit.core import events
from phasesplit.core.events import Cancel, Command, Ended, EndReason, Job, Release, WorkerLoad
from phasesplit.core.kv.block_hashes import short_hash
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_cost import StepCostModel, StepLimits
from phasesplit.core.step_io import StepOutput
from phasesplit.engine.scheduling.batching import plan_step, work_of
from phasesplit.engine.scheduling.block_pool import CacheState
from phasesplit.engine.scheduling.kv_manager import KvManager
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step
from phasesplit.engine.scheduling.speculation.speculator import Speculator
from phasesplit.engine.scheduling.state_manager import SLOTS_PER_SEQUENCE
from phasesplit.engine.scheduling.tier_manager import TierManager

_MAX_REPORTED_HASHES = 16_384
_FULL_ATTENTION = CacheRules()


class Scheduler:
    """The caller applies the router's commands, then loops: `plan` a step, run it, `commit` it.

    An ended sequence keeps its blocks until no running step or KV transfer uses them.
    """

    def __init__(
        self,
        total_blocks: int,
        step_tokens: int,
        max_sequences: int,
        rules: CacheRules = _FULL_ATTENTION,
    ) -> None:
        self.kv = KvManager(
            total_blocks, rules, max_sequences * SLOTS_PER_SEQUENCE * rules.has_state
        )
        self.pool = self.kv.pool
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.sequences: dict[int, Sequence] = {}
        """By attempt id, oldest first."""
        self.events: list[events.Event] = []
        self.limits = StepLimits()
        self.cost_model = StepCostModel()
        self.speculator: Speculator | None = None
        self.tier: TierManager | None = None
        self._counts = events.NO_COUNTS
        self._planned_steps = self._committed_steps = 0
        self._first_tokens: deque[tuple[int, Sequence, events.Token]] = deque()
        """First tokens that came with their KV, each with the step after which it is reported."""
        self._has_progress = False

    @property
    def has_report(self) -> bool:
        return bool(self.events) or self._has_progress

    def apply(self, command: Command) -> Sequence | None:
        """Carry out one of the router's commands. Return the new sequence, if it admitted one."""
        match command:
            case Job():
                return self.admit(command)
            case StepLimits():
                self.limits = command
            case Cancel() | Release() if sequence := self.sequences.get(command.attempt_id):
                is_success = isinstance(command, Release)
                self.end(sequence, EndReason.FINISHED if is_success else EndReason.CANCELLED)
        return None

    def admit(self, job: Job) -> Sequence | None:
        """Allocate the blocks that the job's prompt needs, or refuse it. A worker has no queue."""
        sequence = Sequence(job, num_groups=self.kv.rules.num_groups)
        donor = None if job.donor_id is None else self.sequences.get(job.donor_id)
        if len(self.sequences) >= self.max_sequences or not self.kv.allocate(sequence, donor):
            self._free(sequence, Ended(job.attempt_id, EndReason.NO_CAPACITY))
            return None
        if self.tier and self.tier.begin_load(sequence, self.cost_model):
            sequence.is_loading = True
            self.begin_transfer(sequence)
        elif self.kv.rules.has_state and not sequence.awaiting_kv:
            self.kv.states.follow(sequence, self.sequences.values())
        self.sequences[job.attempt_id] = sequence
        self.events.append(events.Accepted(job.attempt_id))
        return sequence

    def receive_kv(
        self,
        sequence: Sequence,
        first: SampledToken,
        kv_bytes: int,
        link: events.KvLink | None = None,
    ) -> None:
        """Start decoding a sequence whose KV and first token have arrived from a prefill worker."""
        sequence.awaiting_kv = False
        sequence.num_scheduled_tokens = sequence.num_prefill_tokens
        self.kv.receive(sequence)
        self.events.append(events.KvReceived(sequence.job.attempt_id, kv_bytes, link))
        token = self._append(sequence, first)
        # Report it once the sequence's own first step begins, so that the next token follows it
        # after one step. The router uses this copy if the prefill worker's would come too far
        # ahead of the second token for the ITL target.
        if token.finish_reason or self._committed_steps == self._planned_steps:
            self._emit(sequence, token)
        else:
            self._first_tokens.append((self._planned_steps, sequence, token))

    def finish_load(self, sequence: Sequence, loaded_keys: Collection[bytes]) -> None:
        """Let a sequence go on after its load from the tier. It computes whatever is missing."""
        assert self.tier
        tokens = self.tier.finish_load(sequence, loaded_keys)
        self._counts = self._counts.plus(events.WorkerCounts(kv_tier_loaded_tokens=tokens))
        sequence.is_loading, self._has_progress = False, True
        if not sequence.ended:
            self.kv.match_prefix(sequence)
        self.finish_transfer(sequence)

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
            if sequence.waits_for_state:
                continue
            if sequence.is_prefilling and sequence.num_schedulable_tokens:
                self.kv.match_prefix(sequence)
            if sequence.lacks_block and sequence.num_schedulable_tokens:
                self._grow(sequence)
        step = plan_step(self.sequences.values(), self.step_tokens, self.limits, self.cost_model)
        if self.speculator:
            limits = (self.step_tokens, self.limits.itl_s)
            step = self.speculator.add_drafts(step, *limits, self.cost_model)
        self._planned_steps += bool(step)
        self._has_progress |= bool(step) and step[-1].is_prefill  # The backlog has shrunk.
        return self.kv.begin_step(step)

    def roll_back_unsampled(self, chunk: ScheduledChunk) -> ScheduledChunk:
        """Undo a decode chunk whose grammar mask is late, so that a later step computes it again.

        Return an empty chunk to commit in its place. That keeps the sequence's blocks until the
        step ends, because the forward pass is already writing to them.
        """
        chunk.sequence.num_scheduled_tokens = chunk.start
        chunk.sequence.num_inflight_tokens -= 1
        return chunk._replace(end=chunk.start, samples=False)

    def commit(self, step: Step, output: StepOutput, took_s: float | None) -> None:
        """Record a finished step. `took_s` updates the step cost model, unless it is None."""
        self._has_progress = True
        self._committed_steps += 1
        while self._first_tokens and self._first_tokens[0][0] == self._committed_steps:
            _, sequence, first = self._first_tokens.popleft()
            if not sequence.ended:
                self._emit(sequence, first)
        if took_s is not None:
            self.cost_model = self.cost_model.updated(work_of(step), took_s)
        for index, scores in output.prompt_scores.items():
            step[index].sequence.prompt_scores += scores
        assert len(output.tokens) == sum(c.samples + len(c.draft.token_ids) for c in step)
        tokens = iter(output.tokens)
        for chunk in step:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            rejected_tokens = self._take_tokens(chunk, tokens) if chunk.samples else 0
            for tile in sequence.tiles_between(start, end):
                if tile.span.stop <= end:
                    del sequence.embeddings[tile]
            self.kv.commit(chunk, rejected_tokens)
            if self.tier:
                self.tier.offer_new_blocks(sequence)
            sequence.steps_in_flight -= 1
            self._free_if_unused(sequence)

    def report(self) -> events.Report:
        """Return the events since the last report, and the worker's state now."""
        new, self.events, self._has_progress = self.events, [], False
        counts, self._counts = self._counts, events.NO_COUNTS
        hashes: dict[CacheState, list[int]] = {state: [] for state in CacheState}
        for block_hash, state in self.kv.changes(_MAX_REPORTED_HASHES).items():
            hashes[state].append(short_hash(block_hash))
        live = [sequence for sequence in self.sequences.values() if not sequence.ended]
        backlog = _backlog(live)
        return events.Report(
            new,
            self._load(live, backlog),
            self.cost_model,
            self.pool.cached_blocks,
            hashes[CacheState.IDLE],
            hashes[CacheState.USED],
            hashes[CacheState.ABSENT],
            {each.job.attempt_id: each.num_schedulable_tokens for each in backlog},
            counts,
            self.tier.report(_MAX_REPORTED_HASHES) if self.tier else None,
        )

    def report_again(self) -> None:
        """Include everything that is cached in the next reports, for a new router."""
        self.kv.report_again()
        if self.tier:
            self.tier.report_again()

    def _load(self, live: list[Sequence], backlog: list[Sequence]) -> WorkerLoad:
        lengths = [len(each.token_ids) for each in live if not each.job.prefill_only]
        without_kv = [each for each in live if each.num_computed_tokens < each.num_prefill_tokens]
        spans = [(each.num_scheduled_tokens, each.num_prefill_tokens) for each in backlog]
        return WorkerLoad(
            blocks=self.pool.used_blocks,
            sequences=len(self.sequences),
            num_prefills=sum(not each.awaiting_kv for each in without_kv),
            prefill_tokens=sum(end - start for start, end in spans),
            prefill_s=sum(self.cost_model.prefill_s(*span) for span in spans),
            num_decodes=len(lengths),
            decode_context_tokens=sum(lengths),
            num_running_decodes=len(lengths)
            - sum(not each.job.prefill_only for each in without_kv),
        )

    def _take_tokens(self, chunk: ScheduledChunk, tokens: Iterator[SampledToken]) -> int:
        """Append a chunk's sampled tokens, and return how many of its draft tokens are rejected.

        A token counts only if it followed the true text: that is, up to the first that differs
        from the draft. So the reply is the one that single steps would give.
        """
        sequence, drafted_ids = chunk.sequence, chunk.draft.token_ids
        sequence.num_inflight_tokens -= 1
        accepted = 0
        for token, drafted_id in zip_longest(
            list(islice(tokens, 1 + len(drafted_ids))), drafted_ids
        ):
            if sequence.ended:
                break
            self._emit(sequence, self._append(sequence, token))
            if token.token_id != drafted_id:
                break
            accepted += 1
        if drafted_ids:
            self._counts = self._counts.plus(events.WorkerCounts(len(drafted_ids), accepted))
        return len(drafted_ids) - accepted

    def _append(self, sequence: Sequence, sampled: SampledToken) -> events.Token:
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
        return events.Token(job.attempt_id, position, sampled, finish_reason)

    def _emit(self, sequence: Sequence, token: events.Token) -> None:
        self.events.append(token)
        # A prefill-only job lasts until the router releases it, because a decode worker may
        # already be fetching its KV.
        if token.finish_reason and not sequence.job.prefill_only:
            self.end(sequence, EndReason.FINISHED)

    def _grow(self, sequence: Sequence) -> None:
        """Allocate the blocks that the sequence lacks, preempting others if the pool is full."""
        if self.kv.rules.blocks_needed(sequence.length) > self.pool.total_blocks:
            self.end(sequence, EndReason.PREEMPTED)  # It needs a worker with a larger pool.
        # A victim frees nothing if others share all its blocks.
        while not (sequence.ended or self.kv.grow(sequence)) and (victim := self._victim()):
            self.end(victim, EndReason.PREEMPTED)

    def _victim(self) -> Sequence | None:
        """The sequence to preempt: the youngest of the tenant that holds the most blocks.

        It is never the worker's oldest, nor one in a KV transfer unless that lacks blocks itself.
        It is a tenant's oldest only as a last resort, because the router would then preempt others
        to bring that one back.
        """
        sequences = list(self.sequences.values())
        if any(sequence.ended for sequence in sequences):
            return None  # An ended sequence is about to free its blocks.
        blocks: Counter[bytes] = Counter()
        for sequence in sequences:
            blocks[sequence.job.tenant] += sequence.num_held_blocks
        movable = (
            each
            for each in reversed(sequences[1:])
            if each.has_gaps or not (each.awaiting_kv or each.job.prefill_only)
        )
        oldest = set({each.job.tenant: each for each in reversed(sequences)}.values())
        return max(movable, key=lambda s: (s not in oldest, blocks[s.job.tenant]), default=None)

    def _free_if_unused(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.steps_in_flight and not sequence.transfers:
            del self.sequences[sequence.job.attempt_id]
            self._free(sequence, sequence.ended)

    def _free(self, sequence: Sequence, ended: Ended) -> None:
        if self.tier:
            self.tier.offer_all(sequence)
        self.kv.free(sequence)
        self.events.append(ended)


def _backlog(live: list[Sequence]) -> list[Sequence]:
    """The prefills that could run now. One that waits for an image or a mask holds up no other."""
    ready = (each for each in live if each.is_prefilling and each.num_schedulable_tokens)
    # Prefills with the same next block count once, since the prefix cache will share the work.
    return list(
        {
            s.next_block_hash or s: s for s in ready if not (s.waits_for_image or s.waits_for_state)
        }.values()
    )
