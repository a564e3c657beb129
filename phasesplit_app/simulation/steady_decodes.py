"""Advances a simulated worker's decoding sequences together, so a large batch costs no more time.

Between its first token and its last, a sequence only takes one token in every step, and a block in
every 16th. So it is taken out of the real scheduler for that time, and brought up to date only when
it needs a block. The scheduler still admits it, allocates its blocks, preempts it and ends it.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from phasesplit.core.events import Cancel, Command, Job, Release, Report
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.step_cost import StepWork
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import Sequence, Step

_MIN_LEFT_TOKENS = 3
"""A sequence with fewer tokens to go stays in the scheduler."""
_LATE_BLOCKS, _ROOMY_SHARE = 8, 0.5
"""While this share of the pool is free, a sequence may take its blocks up to this many late."""
_TOKEN_IDS = array("i", [0])

OnTokens = Callable[[int, list[float], float], None]
"""Takes an attempt's id, the times of its new tokens, and the time of the token before them."""


@dataclass(slots=True)
class _Entry:
    sequence: Sequence
    steps: int
    """The number of steps that its tokens account for."""
    last_token_s: float


class SteadyDecodes:
    """Call `apply`, `plan` and `report` in place of the scheduler's, and `commit` after its own."""

    def __init__(self, scheduler: Scheduler, on_tokens: OnTokens) -> None:
        self._scheduler, self._on_tokens = scheduler, on_tokens
        self._entries: dict[int, _Entry] = {}
        """By attempt id."""
        self._context_tokens = 0
        self._step_ends_s: list[float] = []
        self._due: defaultdict[int, list[_Entry]] = defaultdict(list)
        """By number of steps: the sequences that then need a block, or have one token left."""
        # With a smaller token budget, decodes may have to take turns.
        self._all_fit = scheduler.max_sequences <= scheduler.step_tokens // 2

    def __len__(self) -> int:
        return len(self._entries)

    def apply(self, command: Command) -> Sequence | None:
        scheduler = self._scheduler
        if isinstance(command, Cancel | Release):
            self.put_back(command.attempt_id)
        elif isinstance(command, Job) and command.donor_id is not None:
            self.put_back(command.donor_id)
        scheduler.max_sequences -= len(self)
        sequence = scheduler.apply(command)
        scheduler.max_sequences += len(self)
        return sequence

    def plan(self) -> Step:
        """Plan the rest of a step, in the tokens and the time that these sequences leave."""
        scheduler = self._scheduler
        if not scheduler.sequences:
            return []
        if self._entries and self._may_preempt():
            for attempt_id in list(self._entries):
                self.put_back(attempt_id)
            by_age = sorted(scheduler.sequences.items(), key=lambda each: each[1].serial_number)
            scheduler.sequences = dict(by_age)
        if not self._entries:
            return scheduler.plan()
        own = tokens, limits, model = scheduler.step_tokens, scheduler.limits, scheduler.cost_model
        scheduler.step_tokens = tokens - len(self)
        scheduler.limits = limits._replace(prefill_step_s=limits.itl_s)  # Callers are waiting.
        scheduler.cost_model = model._replace(
            step_s=model.decode_s(len(self), self._context_tokens)
        )
        step = scheduler.plan()
        scheduler.step_tokens, scheduler.limits, scheduler.cost_model = own
        return step

    def added_to(self, work: StepWork) -> StepWork:
        steps, tokens, pairs, decodes, context_tokens = work
        decodes += len(self._entries)
        return StepWork(steps, tokens, pairs, decodes, context_tokens + self._context_tokens)

    def commit(self, step: Step, now_s: float) -> None:
        """Give each sequence a token, and take over those of `step` that are now decoding."""
        self._step_ends_s.append(now_s)
        self._context_tokens += len(self._entries)
        for entry in self._due.pop(len(self._step_ends_s), ()):
            if self._entries.get(attempt_id := entry.sequence.job.attempt_id) is entry:
                self._catch_up(entry)
                if not self._schedule(entry):
                    self.put_back(attempt_id)
        if step and self._all_fit and not self._may_preempt():
            for chunk in step:
                if chunk.samples:
                    self._take(chunk.sequence, now_s)

    def report(self) -> Report:
        report = self._scheduler.report()
        if not (count := len(self._entries)):
            return report
        load = report.load._replace(
            sequences=report.load.sequences + count,
            num_decodes=report.load.num_decodes + count,
            decode_context_tokens=report.load.decode_context_tokens + self._context_tokens,
            num_running_decodes=report.load.num_running_decodes + count,
        )
        return replace(report, load=load)

    def put_back(self, attempt_id: int) -> None:
        """Return a sequence to the scheduler, if it is here. It misses a step that is under way."""
        if entry := self._entries.pop(attempt_id, None):
            self._catch_up(entry)
            self._context_tokens -= entry.sequence.length
            self._scheduler.sequences[attempt_id] = entry.sequence

    def _may_preempt(self) -> bool:
        """Whether the scheduler's sequences may lack a block. It must then see all the others."""
        scheduler = self._scheduler
        return scheduler.pool.free_blocks < len(scheduler.sequences) * scheduler.kv.rules.num_groups

    def _take(self, sequence: Sequence, now_s: float) -> None:
        job = sequence.job
        saves_states = self._scheduler.kv.rules.has_state and job.cache_scope
        if (
            sequence.ended
            or saves_states
            or sequence.last_length - sequence.length < _MIN_LEFT_TOKENS
        ):
            return
        if self._schedule(entry := _Entry(sequence, len(self._step_ends_s), now_s)):
            self._entries[job.attempt_id] = entry
            self._context_tokens += sequence.length
            del self._scheduler.sequences[job.attempt_id]

    def _schedule(self, entry: _Entry) -> bool:
        """Provide for its steps up to the next block. Return False if the scheduler must do so."""
        sequence = entry.sequence
        kv, length = self._scheduler.kv, len(sequence.token_ids)
        steps = -length % BLOCK_TOKENS + 1
        reads_table = sequence.job.cache_scope or any(kv.rules.windows)
        if not reads_table and kv.pool.free_blocks > kv.pool.total_blocks * _ROOMY_SHARE:
            steps += (_LATE_BLOCKS - 1) * BLOCK_TOKENS
        steps = min(steps, sequence.last_length - 1 - length)
        if steps <= 0 or (sequence.lacks_block and not kv.grow(sequence)):
            return False
        self._due[entry.steps + steps].append(entry)
        return True

    def _catch_up(self, entry: _Entry) -> None:
        if not (times_s := self._step_ends_s[entry.steps :]):
            return
        sequence = entry.sequence
        sequence.token_ids.extend(_TOKEN_IDS * len(times_s))
        sequence.num_scheduled_tokens += len(times_s)
        self._scheduler.kv.advance(sequence, sequence.num_scheduled_tokens)
        self._on_tokens(sequence.job.attempt_id, times_s, entry.last_token_s)
        entry.steps, entry.last_token_s = len(self._step_ends_s), times_s[-1]
