"""Chooses how long each sequence's draft is in a step, which may be no draft at all.

The aim is the most tokens per second. Draft tokens are added best first, for as long as a token's
chance of acceptance, divided by the time that it adds, is above the step's own rate. A larger batch
has a higher rate, so it takes fewer and surer drafts.
"""

from collections import Counter
from collections.abc import Callable
from operator import itemgetter

from phasesplit.core.step_cost import StepCostModel
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit.engine.scheduling.kv_manager import KvManager
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step
from phasesplit.engine.scheduling.speculation.draft import (
    MAX_DRAFT_TOKENS,
    NO_DRAFT,
    Draft,
    Proposer,
)
from phasesplit.engine.scheduling.speculation.suffix_proposer import SuffixProposer

MAX_DECODES = 64
"""A larger batch gets no drafts, since proposing them would hold up the host."""
_MIN_SPEED_UP, _MIN_SPEED_UP_OVER_OVERLAP = 1.03, 1.2
"""A step gets drafts only if they are predicted to raise its rate by this factor.

The second is for a device that overlaps steps, which it cannot do while it drafts.
"""
_MIN_PROBABILITY = 0.05
_RECURRENT_COST_RATIO = 2
"""With recurrent layers, a rejection makes the next step compute the accepted tokens again."""


class Speculator:
    def __init__(
        self,
        kv: KvManager,
        vocab_size: int,
        steps_in_flight: int = 1,
        new_proposer: Callable[[], Proposer] = SuffixProposer,
    ) -> None:
        self.is_drafting = False
        """The last planned step had drafts worth verifying.

        Drafting needs every token on the host, so the next step must not overlap it.
        """
        self.min_probability = _MIN_PROBABILITY
        """No draft token that is less likely than this was worth verifying in that step."""
        self._kv, self._vocab_size, self._new_proposer = kv, vocab_size, new_proposer
        self._min_speed_up = _MIN_SPEED_UP if steps_in_flight == 1 else _MIN_SPEED_UP_OVER_OVERLAP
        self._cost_ratio = _RECURRENT_COST_RATIO if kv.rules.has_state else 1

    def max_draft_tokens(self, sequence: Sequence) -> int:
        if self.min_probability > 1 or len(sequence.token_ids) == sequence.num_prefill_tokens:
            return 0
        return min(MAX_DRAFT_TOKENS, sequence.last_length - len(sequence.token_ids) - 1)

    def propose(self, sequence: Sequence) -> Draft:
        """The sequence's best guess, before any grammar is applied."""
        if (max_tokens := self.max_draft_tokens(sequence)) <= 0:
            return NO_DRAFT
        sequence.proposer = sequence.proposer or self._new_proposer()
        return sequence.proposer.propose(sequence.token_ids, max_tokens, self.min_probability)

    def add_drafts(self, step: Step, step_tokens: int, itl_s: float, model: StepCostModel) -> Step:
        """Lengthen the decode chunks of a step that has just been planned."""
        drafts = self._choose(step, step_tokens, itl_s, model) if step else {}
        self.is_drafting = bool(drafts)
        if drafts:
            step = [self._with_draft(chunk, drafts.get(chunk.sequence, NO_DRAFT)) for chunk in step]
        if drafts or self._kv.rules.has_state:
            step.sort(key=lambda chunk: chunk.is_prefill * 2 or chunk.end - chunk.start > 1)
        return step

    def _choose(
        self, step: Step, step_tokens: int, itl_s: float, model: StepCostModel
    ) -> dict[Sequence, Draft]:
        # Beside a prefill, a step's fixed cost is paid anyway, so a draft would save nothing.
        if step[-1].is_prefill or len(step) > MAX_DECODES:
            self.min_probability = float("inf")
            return {}
        step_s = model.decode_s(len(step), sum(chunk.end for chunk in step))
        plain_rate = len(step) / step_s
        break_even = plain_rate * model.decode_sequence_s * self._cost_ratio
        self.min_probability = max(_MIN_PROBABILITY, break_even * self._min_speed_up)
        drafts = {chunk.sequence: self._draft_for(chunk) for chunk in step}
        candidates = []
        for chunk in step:
            if probabilities := drafts[chunk.sequence].probabilities:
                cost_s = model.draft_token_s(chunk.end) * self._cost_ratio
                candidates += [(p / cost_s, p, cost_s, chunk.sequence) for p in probabilities]
        candidates.sort(key=itemgetter(0), reverse=True)
        # Each token is a row of logits, and memory was set aside for `MAX_SEQUENCES` of those.
        room_tokens = min(step_tokens, MAX_SEQUENCES) - sum(c.end - c.start for c in step)
        expected_tokens, lengths = float(len(step)), Counter[Sequence]()
        for rate, probability, cost_s, sequence in candidates[: max(0, room_tokens)]:
            if rate <= expected_tokens / step_s or (step_s + cost_s) * model.tail_factor > itl_s:
                break
            expected_tokens += probability
            step_s += cost_s
            lengths[sequence] += 1
        if expected_tokens / step_s < plain_rate * self._min_speed_up:
            return {}
        return {sequence: drafts[sequence].first(length) for sequence, length in lengths.items()}

    def _draft_for(self, chunk: ScheduledChunk) -> Draft:
        sequence = chunk.sequence
        # A chunk that repeats tokens after a rejection must succeed, or it could grow without end.
        if chunk.end - chunk.start > 1 or not chunk.samples:
            return NO_DRAFT
        return sequence.grammar_draft if chunk.sampling.grammar else self.propose(sequence)

    def _with_draft(self, chunk: ScheduledChunk, draft: Draft) -> ScheduledChunk:
        # A grammar can force a token that the tokenizer has and the model lacks.
        if chunk.follows_step or not draft.token_ids or max(draft.token_ids) >= self._vocab_size:
            return chunk
        draft = draft.first(self._kv.reserve_draft(chunk, len(draft.token_ids)))
        end = chunk.sequence.num_scheduled_tokens = chunk.end + len(draft.token_ids)
        return chunk._replace(end=end, draft=draft)
