"""Works out which tokens each grammar allows next, away from the steps.

A sequence sits out until its mask is ready, so a slow grammar delays no stream without one.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from phasesplit.engine.sequence import Sequence
from phasesplit.model.vocabulary import compile_grammar

# Nearly every mask is ready in this time, and its stream then misses no step.
_PATIENCE_S = 0.003
_KEPT_GRAMMARS = 16


class Guides:
    def __init__(
        self,
        vocabulary: LLTokenizer | None,
        reject: Callable[[Sequence, str], None],
        wake: Callable[[], None],
    ) -> None:
        self._vocabulary = vocabulary
        self._reject = reject
        self._wake = wake
        self._matchers: dict[Sequence, LLMatcher | None] = {}
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._compiling = ThreadPoolExecutor(2, "grammar-compile")
        self._copying = ThreadPoolExecutor(1, "grammar-copy")
        self._masking = ThreadPoolExecutor(4, "grammar-mask")
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def add(self, sequence: Sequence) -> None:
        self._matchers[sequence] = None

    async def catch_up(self) -> None:
        started = []
        for sequence in list(self._matchers):
            if sequence.ended:
                del self._matchers[sequence]
                if task := self._tasks.pop(sequence, None):
                    task.cancel()
            elif sequence not in self._tasks and sequence.needs_mask:
                started.append(asyncio.create_task(self._update(sequence)))
                self._tasks[sequence] = started[-1]
        if started:
            await asyncio.wait(started, timeout=_PATIENCE_S)

    def _compile(self, grammar: str) -> Future[LLMatcher]:
        assert self._vocabulary
        return self._compiling.submit(compile_grammar, self._vocabulary, grammar)

    async def _update(self, sequence: Sequence) -> None:
        job, matcher = sequence.job, self._matchers[sequence]
        length = len(sequence.token_ids)
        new_ids = sequence.token_ids[max(sequence.masked_length, len(job.prompt_ids)) :]

        def advance(own: LLMatcher) -> bytes:
            own.consume_tokens(new_ids)
            return own.compute_bitmask()

        error = "this worker's copy of the model has no usable tokenizer.json"
        if self._vocabulary:
            if matcher is None:
                # Other sequences may be waiting for it too, so a cancel must not reach it.
                shared = await asyncio.shield(
                    asyncio.wrap_future(self._compiled(job.sampling.grammar))
                )
                matcher = await asyncio.wrap_future(self._copying.submit(shared.deep_copy))
            mask = await asyncio.wrap_future(self._masking.submit(advance, matcher))
            self._matchers[sequence], error = matcher, matcher.get_error()
        if error:
            self._reject(sequence, " ".join(error[:300].split()))
        else:
            sequence.token_mask, sequence.masked_length = mask, length
        del self._tasks[sequence]
        self._wake()
