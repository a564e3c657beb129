"""Records each call when it ends: in the metrics, in the request log and as a trace."""

import asyncio
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from phasesplit.core.errors import PhasesplitError, codes_of
from router.api.auth import Caller
from router.api.call import ApiCall, new_call_id
from router.api.refusals import loggable_reason
from router.outputs.call_metrics import CallMetrics

if TYPE_CHECKING:
    from router.tracing.spans import Tracer

_REFUSAL_LINES_PER_S = 10
"""For requests that are refused before they become calls. Anyone can cause such lines, so they must
not be able to crowd out the others."""


class CallLog:
    def __init__(self, metrics: CallMetrics, tracer: "Tracer | None") -> None:
        self._metrics = metrics
        self._tracer = tracer
        self._second = 0
        self._refusal_lines = 0
        """Those of that second."""

    def add(self, call: ApiCall, error: BaseException | None) -> None:
        has_left = isinstance(error, asyncio.CancelledError | ConnectionError)
        outcome = "cancelled" if has_left else codes_of(error).outcome if error else "ok"
        entry = _new_entry(call.id, call.api, outcome, time.monotonic() - call.began_s)
        stage_times_s: dict[str, float] = {}
        if call.generations:
            # The slowest choice is the one that the caller waited for.
            slowest = max(call.generations, key=lambda each: sum(each.stage_times_s.values()))
            stage_times_s = slowest.stage_times_s
            entry["choices"] = len(call.generations)
            entry |= {"prompt_tokens": call.prompt_tokens, "output_tokens": call.output_tokens}
            entry["cached_tokens"] = call.cached_tokens
            entry |= slowest.describe()
        caller = call.caller
        self._metrics.record(entry, caller.key.name)
        # A copy, since any key can read the entry above on the live page.
        entry = entry | _identify(caller)
        if error and not has_left:
            entry["error"] = loggable_reason(error)
        if self._tracer:
            parent = {"traceparent": caller.traceparent, "tracestate": caller.tracestate}
            times = call.began_s, call.submitted_s, stage_times_s
            if trace_id := self._tracer.add_call(entry, parent, *times):
                entry["trace_id"] = trace_id
        self._metrics.log(entry)

    def add_unauthenticated(self, api: str, caller: Caller) -> None:
        problem = "removed, or not for this route" if caller.key.name else "missing or wrong"
        self._add_refusal(api, caller, "unauthenticated", f"The key is {problem}.")

    def add_refusal(self, api: str, caller: Caller, error: PhasesplitError) -> None:
        """Record a request that had no `ApiCall`, such as one that could not be read."""
        self._add_refusal(api, caller, codes_of(error).outcome, loggable_reason(error))

    def _add_refusal(self, api: str, caller: Caller, outcome: str, reason: str) -> None:
        # A wrong key has no name either, and must not count against the valid keys that have none.
        is_anonymous = outcome == "unauthenticated" and not caller.key.name
        self._metrics.count(outcome, None if is_anonymous else caller.key.name)
        if self._second != (second := int(time.monotonic())):
            self._second, self._refusal_lines = second, 0
        self._refusal_lines += 1
        if self._refusal_lines <= _REFUSAL_LINES_PER_S:
            entry = _new_entry(new_call_id(), api, outcome, 0.0)
            self._metrics.log(entry | _identify(caller) | {"error": reason})

    async def close(self) -> None:
        """Send the spans that still wait. Calling this again does nothing."""
        tracer, self._tracer = self._tracer, None
        if tracer:
            await asyncio.to_thread(tracer.close)


def _new_entry(call_id: str, api: str, outcome: str, elapsed_s: float) -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "id": call_id,
        "api": api,
        "outcome": outcome,
        "seconds": round(elapsed_s, 4),
    }


def _identify(caller: Caller) -> dict[str, str]:
    known = {"key": caller.key.name, "client_request_id": caller.request_id}
    return {name: value for name, value in known.items() if value}
