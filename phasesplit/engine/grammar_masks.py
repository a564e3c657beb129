"""Structured output: computes which tokens each sequence's grammar allows next.

Masks are computed on other threads. A sequence is left out of steps until its mask is ready, so a
slow grammar does not delay other sequences.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLTokenizer

from phasesplit.core.events import EndReason
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.model.vocabulary import compile_grammar

# How long a step waits for masks. Nearly all are ready by then, and their sequences miss no step.
_MASK_WAIT_S = 0.003
# A resubmitted reply is fed to its matcher this many tokens at a time, because llguidance
# limits the work between two masks.
_REPLAY_TOKENS = 16


class GrammarMasks:
    def __init__(
        self,
        vocabulary: LLTokenizer | None,
        abort: Callable[[Sequence, EndReason, str], None],
        wake: Callable[[], None],
    ) -> None:
        self._vocabulary = vocabulary
        self._abort = abort
        self._wake = wake
        self._matchers: dict[Sequence, LLMatcher | None] = {}
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._compiling = ThreadPoolExecutor(2, "grammar-compile")
        self._masking = ThreadPoolExecutor(4, "grammar-mask")
        self._compile_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """One for each grammar, so that the requests of a slow grammar occupy only one thread."""

    def add(self, sequence: Sequence) -> None:
        self._matchers[sequence] = None

    async def refresh(self, forward_done: Future[None] | None = None) -> None:
        """Start computing the masks that are due, and wait briefly for them.

        With `forward_done`, also wait for as long as that forward pass is running.
        """
        started = []
        for sequence in list(self._matchers):
            if sequence.ended:
                del self._matchers[sequence]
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
        job, vocabulary, matcher = sequence.job, self._vocabulary, self._matchers[sequence]
        grammar, length = job.sampling.grammar, len(sequence.token_ids)
        new_ids = sequence.token_ids[max(sequence.masked_length, len(job.prompt_ids)) :]

        def advance() -> tuple[LLMatcher, bytes]:
            assert vocabulary
            # Each sequence compiles its own. Copies would share a lexer's limits and errors.
            own = matcher or compile_grammar(vocabulary, grammar)
            for start in range(0, len(new_ids) or 1, _REPLAY_TOKENS):
                own.consume_tokens(new_ids[start : start + _REPLAY_TOKENS])
                mask = own.compute_bitmask()
            return own, mask

        error = "this worker's copy of the model has no usable tokenizer.json"
        if vocabulary:
            if matcher:
                own, mask = await asyncio.wrap_future(self._masking.submit(advance))
            else:
                async with self._compile_locks.setdefault(grammar, asyncio.Lock()):
                    own, mask = await asyncio.wrap_future(self._compiling.submit(advance))
            self._matchers[sequence], error = own, own.get_error()
        if error:
            cause = " ".join(error[:300].split())
            detail = f"The reply's format cannot be followed: {cause}"
            self._abort(sequence, EndReason.INVALID_GRAMMAR, detail)
        else:
            sequence.token_mask, sequence.masked_length = mask, length
        del self._tasks[sequence]
        self._wake()
