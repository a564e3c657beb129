"""One choice of a reply as the APIs see it: a stream of text and tokens, and then a summary."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from phasesplit.core.sampling import FinishReason, SampledToken
from phasesplit.v1 import inference_pb2
from router.outputs.detokenizer import Detokenizer, StopStrings
from router.outputs.metrics import STAGES, Metrics
from router.outputs.parsing.reply_parser import ReplyParser, ReplyPart, append_part
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.request import Request, RequestState, plain_token

_MAX_DELTA_TOKENS = 64


class OutputDelta(NamedTuple):
    text: str
    tokens: Sequence[SampledToken]
    parts: Sequence[ReplyPart] | None
    """The text as reasoning, content and calls. None if the reply has no parser: it is content."""


class Generation:
    """A context manager: entering it queues the request, and leaving it cancels what remains.

    Tokens are detokenized as they arrive, so a stop string ends the request even if no one is
    reading. If too many wait to be read, the request is paused until the caller has caught up.
    """

    def __init__(
        self,
        request: Request,
        dispatcher: Dispatcher,
        detokenizer: Detokenizer | None,
        stop_strings: StopStrings,
        parser: ReplyParser | None,
        max_unread_tokens: int,
        metrics: Metrics,
        arrived_s: float,
    ) -> None:
        self.request = request
        request.on_change = self._on_change
        self.read_tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        """Set when the last delta is read."""
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._changed = asyncio.Event()
        self._detokenizer = detokenizer
        self._stops = stop_strings
        self._parser = parser
        self._max_unread_tokens = max_unread_tokens
        self._unread: deque[tuple[str, SampledToken]] = deque()
        self._seen_tokens = len(request.tokens)
        self._num_detokenized = 0
        self._pending_finish_reason: FinishReason | None = None
        self._last_token_s = arrived_s
        self._ttft_s: float | None = None

    @property
    def api_finish_reason(self) -> str | None:
        """As `finish_reason`, but "tool_calls" if the reply made any."""
        has_calls = (
            self.finish_reason == "stop" and self._parser and self._parser.has_complete_calls
        )
        return "tool_calls" if has_calls else self.finish_reason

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
        self._unread.clear()
        if self.finish_reason:
            for state, spent_s in self.request.time_in_state_s.items():
                self._metrics.stages_s[state].observe(spent_s)

    async def deltas(self) -> AsyncIterator[OutputDelta]:
        request = self.request
        while not self.finish_reason:
            if self._unread:
                yield self._next_delta()
            elif self._pending_finish_reason:  # The caller had the whole reply before it resumed.
                self.finish_reason = self._pending_finish_reason
            elif self._num_detokenized < len(request.tokens):
                # Replay a resumed stream's tokens, in slices, to restore the detokenizer's state.
                self._detokenize(_MAX_DELTA_TOKENS)
                await asyncio.sleep(0)
            elif request.finish_reason:  # It was ended after its last token had been read.
                self.finish_reason = request.finish_reason
                text = self._detokenizer.flush() if self._detokenizer else ""
                text = self._stops.add(text, may_stop=True) + self._stops.flush()
                yield OutputDelta(text, (), self._parser.add(text, True) if self._parser else None)
            elif request.error:
                raise request.error
            else:
                if request.state is RequestState.PAUSED:
                    self._dispatcher.resume(request)
                self._changed.clear()
                await self._changed.wait()

    def summary(self) -> inference_pb2.Finished:
        request = self.request
        return inference_pb2.Finished(
            finish_reason=self.api_finish_reason or "",
            usage=inference_pb2.Usage(
                prompt_tokens=len(request.prompt_ids),
                completion_tokens=self.read_tokens,
                cached_tokens=request.cached_tokens,
                reasoning_tokens=self.reasoning_tokens,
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
        if self.request.error or len(self.request.tokens) == self._seen_tokens:
            return
        self._seen_tokens += 1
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
        request = self.request
        if self._num_detokenized == len(request.tokens) - 1:  # Unless a replay is still going on.
            self._detokenize(1)
        sent_tokens = max(self.read_tokens, len(request.resumed_ids))
        if len(request.tokens) - sent_tokens >= self._max_unread_tokens:
            self._dispatcher.pause(request)

    def _next_delta(self) -> OutputDelta:
        text = ""
        tokens: list[SampledToken] = []
        parts: list[ReplyPart] | None = [] if self._parser else None
        while self._unread and len(tokens) < _MAX_DELTA_TOKENS:
            token_text, token = self._unread.popleft()
            text += token_text
            tokens.append(token)
            if parts is not None:
                for part in self._parse(token_text):
                    append_part(parts, part)
        self.read_tokens += len(tokens)
        if not self._unread:
            self.finish_reason = self._pending_finish_reason
        return OutputDelta(text, tokens, parts)

    def _parse(self, token_text: str) -> list[ReplyPart]:
        """Parse the token that is being read. Tokens are parsed singly, to count the reasoning."""
        parser = self._parser
        assert parser
        was_reasoning = parser.is_reasoning
        parts = parser.add(token_text, bool(self._pending_finish_reason) and not self._unread)
        self.reasoning_tokens += was_reasoning or parser.is_reasoning
        return parts

    def _detokenize(self, max_tokens: int) -> None:
        """Detokenize up to this many of the request's tokens, and stop at the reply's end."""
        request, start = self.request, self._num_detokenized
        for index, token in enumerate(request.tokens[start : start + max_tokens], start):
            text = self._text_of(token)
            if index < len(request.resumed_ids):
                self.read_tokens += 1
                if self._parser:
                    self._parse(text)
            else:
                self._unread.append((text, token))
            if token.logprob or token.prompt_scores:
                request.tokens[index] = plain_token(token.token_id)  # The rest is freed once read.
            if self._pending_finish_reason:
                if not request.finish_reason:
                    self._dispatcher.finish(request)
                break

    def _text_of(self, token: SampledToken) -> str:
        request = self.request
        self._num_detokenized += 1
        is_last = self._num_detokenized == len(request.tokens)
        reason = self._pending_finish_reason = request.finish_reason if is_last else None
        if self._detokenizer is None:
            return ""
        # By default, the token that stops a reply is not part of its text.
        is_dropped = reason == "stop" and not self._stops.includes_stop
        text = "" if is_dropped else self._detokenizer.add(token.token_id)
        if reason:
            text += self._detokenizer.flush()
        text = self._stops.add(text, may_stop=self._num_detokenized > request.sampling.min_tokens)
        if self._stops.matched:
            self._pending_finish_reason = "stop"
        return text + self._stops.flush() if self._pending_finish_reason else text
