"""Structured output: computes which tokens each sequence's grammar allows next.

Masks are computed on other threads. A sequence is left out of steps until its mask is ready, so a
slow grammar does not delay other sequences.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLTokenizer

from phasesplit.core.errors import first_line
from phasesplit.core.events import EndReason
from phasesplit.engine.grammar_drafts import DraftRequest, GrammarDrafter
from phasesplit.engine.grammar_threads import GrammarThreads
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.engine.scheduling.speculation.draft import NO_DRAFT, Draft
from phasesplit.engine.scheduling.speculation.speculator import Speculator
from phasesplit.model.vocabulary import compile_grammar

MASK_TIMEOUT_S = 120.0
"""The limit for one mask, including the grammar's compilation and any wait for a thread."""
# A grammar that takes this much CPU time to compile is compiled once, and copied for the tenant's
# other sequences. A quicker one is not, because copies cannot compute masks in parallel.
_COPY_ABOVE_S = 0.02
# How long a step waits for masks. Nearly all are ready by then, and their sequences miss no step.
_MASK_WAIT_S = 0.003
# A resubmitted reply is fed to its matcher this many tokens at a time, because llguidance
# limits the work between two masks.
_REPLAY_TOKENS = 16

_log = logging.getLogger(__name__)


@dataclass
class _Grammar:
    """One tenant's grammar, for as long as any of its sequences uses it."""

    text: str
    template: LLMatcher | None = None
    """A matcher in the initial state, if the grammar is slow to compile."""


@dataclass
class _SequenceState:
    grammar: _Grammar
    drafter: GrammarDrafter | None
    matcher: LLMatcher | None = None
    is_copy: bool = False
    """`deep_copy` does not copy the lexer. Copies share its lock, its state limit and its errors.
    """


class _Result(NamedTuple):
    mask: bytes = b""
    error: str = ""
    """llguidance's."""
    draft: Draft = NO_DRAFT


class GrammarMasks:
    def __init__(
        self,
        vocabulary: LLTokenizer | None,
        abort: Callable[[Sequence, EndReason, str], None],
        wake: Callable[[], None],
        speculator: Speculator | None = None,
    ) -> None:
        self._speculator = speculator
        self._vocabulary = vocabulary
        self._abort = abort
        self._wake = wake
        self._states: dict[Sequence, _SequenceState] = {}
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._compiling = GrammarThreads("grammar-compile", max_threads=8, threads_per_tenant=2)
        self._masking = GrammarThreads("grammar-mask", max_threads=16, threads_per_tenant=4)
        self._grammars: WeakValueDictionary[tuple[bytes, str], _Grammar] = WeakValueDictionary()
        """By tenant and text."""

    def add(self, sequence: Sequence) -> None:
        tenant, text = sequence.job.tenant, sequence.job.sampling.grammar
        grammar = self._grammars.setdefault((tenant, text), _Grammar(text))
        drafter = None
        if self._speculator and self._vocabulary:
            drafter = GrammarDrafter(self._vocabulary, sequence.job.sampling.stop_token_ids)
        self._states[sequence] = _SequenceState(grammar, drafter)

    async def refresh(self, forward_done: Future[None] | None = None) -> None:
        """Start computing the masks that are due, and wait briefly for them.

        With `forward_done`, also wait for as long as that forward pass is running.
        """
        started = []
        for sequence in list(self._states):
            if sequence.ended:
                del self._states[sequence]
                if task := self._tasks.pop(sequence, None):
                    task.cancel()
            elif sequence not in self._tasks and sequence.needs_mask:
                started.append(asyncio.create_task(self._update(sequence)))
                self._tasks[sequence] = started[-1]
        if not started:
            return
        _, unfinished = await asyncio.wait(started, timeout=_MASK_WAIT_S)
        if unfinished and forward_done:
            all_finished = asyncio.ensure_future(asyncio.wait(unfinished))
            either: list[asyncio.Future[Any]] = [all_finished, asyncio.wrap_future(forward_done)]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            all_finished.cancel()

    async def _update(self, sequence: Sequence) -> None:
        """Give the sequence its next mask, or end it with the cause."""
        length = len(sequence.token_ids)
        try:
            async with asyncio.timeout(MASK_TIMEOUT_S):
                mask, error, draft = await self._compute_mask(sequence, length)
        except TimeoutError:
            detail = f"The reply's format took over {MASK_TIMEOUT_S:g} s for one token."
            self._abort(sequence, EndReason.FAILED, detail)
        except Exception as failure:
            _log.exception("Computing a grammar's mask failed")
            detail = f"The worker could not apply the reply's format: {first_line(failure)}"
            self._abort(sequence, EndReason.FAILED, detail)
        else:
            if error:
                cause = " ".join(error[:300].split())
                detail = f"The reply's format cannot be followed: {cause}"
                self._abort(sequence, EndReason.INVALID_GRAMMAR, detail)
            else:
                sequence.token_mask, sequence.masked_length = mask, length
                sequence.grammar_draft = draft
        del self._tasks[sequence]
        self._wake()

    async def _compute_mask(self, sequence: Sequence, length: int) -> _Result:
        """Return the mask and the draft that follow the sequence's first `length` tokens."""
        if self._vocabulary is None:
            return _Result(error="this worker's copy of the model has no usable tokenizer.json")
        state, tenant = self._states[sequence], sequence.job.tenant
        text, may_copy = state.grammar.text, True
        while True:
            is_new = state.matcher is None
            if state.matcher is None:
                create = partial(_new_matcher, self._vocabulary, state.grammar, may_copy)
                state.matcher, state.is_copy = await self._compiling.run(tenant, text, create)
            start = len(sequence.job.prompt_ids) if is_new else sequence.masked_length
            new_ids, request = list(sequence.token_ids[start:length]), self._draft_request(sequence)
            advance = partial(_advance, state.matcher, new_ids, state.drafter, request)
            # Copies take turns, or one would wait for their lexer while it holds the GIL. So do a
            # grammar's first masks, which may be slow.
            key = text if state.is_copy or is_new else sequence
            result = await self._masking.run(tenant, key, advance)
            if not (result.error and (state.is_copy or state.drafter)):
                return result
            # Other sequences may have used up the shared lexer, or a draft may have broken the
            # matcher. So start again with neither.
            state.matcher, state.drafter, state.grammar.template, may_copy = None, None, None, False

    def _draft_request(self, sequence: Sequence) -> DraftRequest | None:
        speculator = self._speculator
        if not (speculator and (max_tokens := speculator.max_draft_tokens(sequence)) > 0):
            return None
        return DraftRequest(speculator.propose(sequence), max_tokens, speculator.min_probability)


def _new_matcher(
    vocabulary: LLTokenizer, grammar: _Grammar, may_copy: bool
) -> tuple[LLMatcher, bool]:
    """Return a matcher in the initial state, and whether it is a copy of the grammar's template."""
    if not (may_copy and (template := grammar.template)):
        began_s = time.thread_time()
        template = compile_grammar(vocabulary, grammar.text)
        if not may_copy or template.is_error() or time.thread_time() - began_s < _COPY_ABOVE_S:
            return template, False
        grammar.template = template
    return template.deep_copy(), True


def _advance(
    matcher: LLMatcher,
    token_ids: list[int],
    drafter: GrammarDrafter | None,
    request: DraftRequest | None,
) -> _Result:
    for start in range(0, len(token_ids) or 1, _REPLAY_TOKENS):
        matcher.consume_tokens(token_ids[start : start + _REPLAY_TOKENS])
        mask = matcher.compute_bitmask()
    draft = NO_DRAFT
    if drafter:
        drafter.observe(token_ids)
        if request and not matcher.is_error():
            draft = drafter.draft(matcher, mask, request)
    return _Result(mask, matcher.get_error(), draft)
