"""One choice of a reply as the APIs see it: a stream of text and tokens, and then a summary."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from phasesplit.core.sampling import FinishReason, SampledToken
from phasesplit.v1 import inference_pb2
from router.outputs.detokenizer import Detokenizer, StopStrings
from router.outputs.metrics import STAGES, Metrics
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.request import Request

_MAX_DELTA_TOKENS = 64


class OutputDelta(NamedTuple):
    text: str
    tokens: list[SampledToken]


class Generation:
    """A context manager: entering it queues the request, and leaving it cancels what remains.

    Tokens wait in the request until they are read, so a slow caller delays no other.
    """

    def __init__(
        self,
        request: Request,
        dispatcher: Dispatcher,
        detokenizer: Detokenizer | None,
        stop_strings: Sequence[str],
        metrics: Metrics,
        arrived_s: float,
    ) -> None:
        self.request = request
        request.on_change = self._on_change
        self.read_tokens = 0
        self.finish_reason: FinishReason | None = None
        """Set when the last delta is read."""
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._changed = asyncio.Event()
        self._detokenizer = detokenizer
        self._stops = StopStrings(stop_strings)
        self._last_token_s = arrived_s
        self._ttft_s: float | None = None

    @property
    def stage_times_s(self) -> dict[str, float]:
        """The time in each stage, by its name in `Timing` and the request log."""
        times_s = self.request.time_in_state_s.items()
        return {f"{STAGES[state]}_s": time_s for state, time_s in times_s}

    def __enter__(self) -> "Generation":
        self._dispatcher.submit(self.request)
        return self

    def __exit__(self, *exception: object) -> None:
        self._dispatcher.cancel(self.request)
        if self.finish_reason:
            for state, spent_s in self.request.time_in_state_s.items():
                self._metrics.stages_s[state].observe(spent_s)

    async def deltas(self) -> AsyncIterator[OutputDelta]:
        request, resumed_tokens = self.request, len(self.request.resumed_ids)
        while not self.finish_reason:
            if self.read_tokens < resumed_tokens:
                # The caller has these tokens. Replaying them restores the detokenizer's state.
                self._next_delta(min(resumed_tokens - self.read_tokens, _MAX_DELTA_TOKENS))
                await asyncio.sleep(0)
            elif self.read_tokens < len(request.tokens):
                yield self._next_delta(_MAX_DELTA_TOKENS)
            elif request.error:
                raise request.error
            else:
                self._changed.clear()
                await self._changed.wait()

    def summary(self) -> inference_pb2.Finished:
        request = self.request
        return inference_pb2.Finished(
            finish_reason=self.finish_reason or "",
            usage=inference_pb2.Usage(
                prompt_tokens=len(request.prompt_ids),
                completion_tokens=self.read_tokens,
                cached_tokens=request.cached_tokens,
            ),
            route=inference_pb2.Route(**self._route()),
            timing=inference_pb2.Timing(**self.stage_times_s),
        )

    def describe(self) -> dict[str, Any]:
        times_s = [("ttft_s", self._ttft_s), *self.stage_times_s.items()]
        rounded = {name: round(time_s, 4) for name, time_s in times_s if time_s is not None}
        return {"finish_reason": self.finish_reason, **rounded, **self._route()}

    def _route(self) -> dict[str, Any]:
        if (attempt := self.request.attempt) is None:
            return {}
        return {
            "prefill_worker": attempt.prefill.name,
            "decode_worker": attempt.decode.name,
            "kv_bytes": attempt.kv_bytes,
            "recoveries": self.request.recoveries,
            "reason": attempt.placement.reason.value,
        }

    def _on_change(self) -> None:
        self._changed.set()
        if self.request.error:
            return
        metrics, now_s = self._metrics, time.monotonic()
        waited_s, self._last_token_s = now_s - self._last_token_s, now_s
        metrics.output_tokens.inc()
        if self._ttft_s is None:
            self._ttft_s = waited_s
            metrics.ttft_s.observe(waited_s)
            metrics.prompt_tokens.inc(len(self.request.prompt_ids))
            metrics.cached_tokens.inc(self.request.cached_tokens)
            if attempt := self.request.attempt:
                metrics.routes[attempt.placement.reason].inc()
        else:
            metrics.itl_s.observe(waited_s)

    def _next_delta(self, max_tokens: int) -> OutputDelta:
        start, text = self.read_tokens, ""
        for token in self.request.tokens[start : start + max_tokens]:
            text += self._read(token)
            if self.finish_reason:
                self._dispatcher.finish(self.request)
                break
        return OutputDelta(text, self.request.tokens[start : self.read_tokens])

    def _read(self, token: SampledToken) -> str:
        request = self.request
        self.read_tokens += 1
        if self.read_tokens == len(request.tokens):
            self.finish_reason = request.finish_reason
        if self._detokenizer is None:
            return ""
        # The token that stops a reply is not part of its text.
        text = "" if self.finish_reason == "stop" else self._detokenizer.add(token.token_id)
        if self.finish_reason:
            text += self._detokenizer.flush()
        text = self._stops.add(text, may_stop=self.read_tokens > request.sampling.min_tokens)
        if self._stops.matched:
            self.finish_reason = "stop"
        return text + self._stops.flush() if self.finish_reason else text
