"""One choice of a reply as the APIs see it: a stream of text and tokens, and then a summary."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, Protocol

from phasesplit.core.sampling import FinishReason, SampledToken
from phasesplit.v1 import inference_pb2
from router.outputs.call_metrics import STAGES, CallMetrics
from router.outputs.detokenizer import Detokenizer, StopStrings
from router.outputs.parsing.reply_parser import ReplyParser, ReplyPart, append_part
from router.outputs.write_queue import WriteQueue
from router.scheduling.request import Request, ignore_change, plain_token

_MAX_DELTA_TOKENS = 64


class OutputDelta(NamedTuple):
    text: str
    tokens: Sequence[SampledToken]
    parts: Sequence[ReplyPart] | None
    """The text as reasoning, content and calls. None if the reply has no parser: it is content."""


class RequestControl(Protocol):
    """What can be done to a submitted request. `Dispatcher` describes each."""

    def finish(self, request: Request) -> None: ...
    def cancel(self, request: Request) -> None: ...
    def pause(self, request: Request) -> None: ...
    def resume(self, request: Request) -> None: ...


class Generation:
    """Follows one request. Create it before the request is submitted, and `close` it afterwards.

    Tokens are detokenized as they arrive, so a stop string ends the request even if no one is
    reading. If too many wait to be read, the request is paused until the caller has caught up.
    """

    def __init__(
        self,
        request: Request,
        control: RequestControl,
        detokenizer: Detokenizer | None,
        stop_strings: StopStrings,
        parser: ReplyParser | None,
        max_unread_tokens: int,
        metrics: CallMetrics,
        write_queue: WriteQueue,
        arrived_s: float,
    ) -> None:
        self.request = request
        request.on_change = self._on_change
        self.read_tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        """Set when the last delta is read."""
        self._control = control
        self._metrics = metrics
        self._write_queue = write_queue
        self._waiter: asyncio.Future[None] | None = None
        """What `deltas` awaits while it has nothing to yield."""
        self._is_paused = False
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

    def close(self) -> None:
        """Cancel whatever remains of the request."""
        self._control.cancel(self.request)
        self.request.on_change = ignore_change  # Or only the garbage collector would free both.
        self._unread.clear()
        if self.finish_reason:
            for state, spent_s in self.request.time_in_state_s.items():
                self._metrics.stages_s[STAGES[state]].observe(spent_s)

    async def deltas(self) -> AsyncIterator[OutputDelta]:
        request = self.request
        while not self.finish_reason:
            if self._unread:
                yield self._next_delta()
                if self._unread:  # They arrived during the write. Other streams go first.
                    await self._write_queue.next_turn()
            elif self._pending_finish_reason:  # The caller had the whole reply before it resumed.
                self.finish_reason = self._pending_finish_reason
            elif self._num_detokenized < len(request.tokens):
                # Replay a resumed stream's tokens, in slices, to restore the detokenizer's state.
                self._replay(_MAX_DELTA_TOKENS)
                await asyncio.sleep(0)
            elif request.finish_reason:  # It was ended after its last token had been read.
                self.finish_reason = request.finish_reason
                text = self._detokenizer.flush() if self._detokenizer else ""
                text = self._stops.add(text, may_stop=True) + self._stops.flush()
                yield OutputDelta(text, (), self._parser.add(text, True) if self._parser else None)
            elif request.error:
                raise request.error
            else:
                self._waiter = waiter = self._write_queue.new_waiter()
                if self._is_paused:
                    self._is_paused = False
                    self._control.resume(request)
                await waiter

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
        return route._asdict() if (route := self.request.route) else {}

    def _on_change(self) -> None:
        request = self.request
        if waiter := self._waiter:
            self._waiter = None
            self._write_queue.add(waiter, is_urgent=self._ttft_s is None)
        num_tokens = len(request.tokens)
        if request.error or num_tokens == self._seen_tokens:
            return
        self._seen_tokens = num_tokens
        now_s = time.monotonic()
        waited_s, self._last_token_s = now_s - self._last_token_s, now_s
        if self._ttft_s is None:
            self._ttft_s = waited_s
            self._metrics.add_first_token(request, waited_s)
        else:
            self._metrics.itl_s.observe(waited_s)
        if self._num_detokenized == num_tokens - 1:  # Unless a replay is still going on.
            self._detokenize_next()
        limit = self._max_unread_tokens
        if (
            num_tokens - self.read_tokens >= limit
            and num_tokens - len(request.resumed_ids) >= limit
        ):
            self._is_paused = True
            self._control.pause(request)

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

    def _replay(self, max_tokens: int) -> None:
        """Detokenize up to this many of the request's tokens, and stop at the reply's end."""
        for _ in range(min(max_tokens, len(self.request.tokens) - self._num_detokenized)):
            self._detokenize_next()
            if self._pending_finish_reason:
                break

    def _detokenize_next(self) -> None:
        request, index = self.request, self._num_detokenized
        token = request.tokens[index]
        text = self._text_of(token)
        if index < len(request.resumed_ids):
            self.read_tokens += 1
            if self._parser:
                self._parse(text)
        else:
            self._unread.append((text, token))
        if token.logprob or token.prompt_scores:
            request.tokens[index] = plain_token(token.token_id)  # The rest is freed once read.
        if self._pending_finish_reason and not request.finish_reason:
            self._control.finish(request)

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
