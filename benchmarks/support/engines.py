"""phasesplit's engine and transformers behind one interface, to time them on the same work."""

import asyncio
import time
from array import array
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

import torch

from phasesplit.core.events import Ended, Job, Token
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.engine import Engine

Answer = TypeVar("Answer")


class TimedEngine(Protocol):
    def time_phases(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        """Return the seconds to prefill all the streams, and those for `steps` decode steps."""


def prompts(streams: int, prompt_tokens: int) -> torch.Tensor:
    return torch.randint(256, (streams, prompt_tokens), generator=torch.Generator().manual_seed(0))


class PhasesplitEngine:
    """The engine as a worker runs it. Times include scheduling, thread hand-off and sampling."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.scheduler.speculator = None  # A step must be one token, as it is for the peers.
        self.peak_kv_tokens = 0
        self._runner = asyncio.Runner()
        self._running = self._runner.get_loop().create_task(engine.run())

    def time_phases(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        return self._run(self._time(streams, prompt_tokens, steps))

    def logprobs(self, prompt: list[int]) -> list[float]:
        """Return the logprob of each prompt token after the first."""

        async def score() -> list[float]:
            assert self._engine.apply(Job(0, prompt, [], SamplingParams(1, prompt_logprobs=0)))
            while True:
                for event in (await self._engine.next_report(1)).events:
                    if isinstance(event, Token):
                        await self._clear()
                        return array("f", event.sampled.prompt_scores).tolist()

        return self._run(score())

    def _run(self, work: Coroutine[Any, Any, Answer]) -> Answer:
        task = self._runner.get_loop().create_task(work)
        self._runner.run(asyncio.wait([task, self._running], return_when="FIRST_COMPLETED"))
        if self._running.done():
            self._running.result()  # The engine ends only by raising.
        return task.result()

    async def _time(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        engine = self._engine
        # Early streams decode while later ones prefill, so max_tokens needs a margin.
        sampling = SamplingParams(steps + 2 * streams, temperature=0)
        began_s = time.perf_counter()
        for attempt_id, prompt in enumerate(prompts(streams, prompt_tokens).tolist()):
            assert engine.apply(Job(attempt_id, prompt, [], sampling))
        times_s: list[float] = []
        while len(times_s) <= steps:
            for event in (await engine.next_report(1)).events:
                assert not isinstance(event, Ended) or len(times_s) > steps
                if isinstance(event, Token) and event.attempt_id == streams - 1:
                    times_s.append(time.perf_counter())
        self.peak_kv_tokens = engine.scheduler.pool.used_blocks * BLOCK_TOKENS
        await self._clear()
        return times_s[0] - began_s, times_s[steps] - times_s[0]

    async def _clear(self) -> None:
        self._engine.cancel_all()
        while self._engine.scheduler.sequences or self._engine.scheduler.events:
            await self._engine.next_report(1)

    def close(self) -> None:
        self._runner.close()


class TransformersEngine:
    def __init__(self, model: Any) -> None:
        self._model = model

    @torch.inference_mode()
    def time_phases(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        token_ids, cache = prompts(streams, prompt_tokens).to(self._model.device), None
        times_s = [time.perf_counter()]
        for _ in range(1 + steps):
            output = self._model(token_ids, past_key_values=cache, logits_to_keep=1)
            token_ids, cache = output.logits.argmax(2), output.past_key_values
            token_ids.tolist()  # A server needs each token on the host.
            times_s.append(time.perf_counter())
        return times_s[1] - times_s[0], times_s[-1] - times_s[1]
