"""Records each call when it ends: in the metrics, in the request log and as a trace."""

import asyncio
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from phasesplit.core.errors import codes_of
from router.api.auth import Caller
from router.api.call import ApiCall, new_call_id
from router.api.refusals import loggable_reason
from router.outputs.call_metrics import CallMetrics

if TYPE_CHECKING:
    from router.tracing.spans import Tracer

_UNAUTHENTICATED_LINES_PER_S = 10
"""Anyone can cause such lines, so they must not be able to crowd out the others."""


class CallLog:
    def __init__(self, metrics: CallMetrics, tracer: "Tracer | None") -> None:
        self._metrics = metrics
        self._tracer = tracer
        self._second = 0
        self._unauthenticated_lines = 0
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
        self._metrics.count("unauthenticated")
        if self._second != (second := int(time.monotonic())):
            self._second, self._unauthenticated_lines = second, 0
        self._unauthenticated_lines += 1
        if self._unauthenticated_lines <= _UNAUTHENTICATED_LINES_PER_S:
            problem = "removed, or not for this route" if caller.key.name else "missing or wrong"
            entry = _new_entry(new_call_id(), api, "unauthenticated", 0.0)
            self._metrics.log(entry | _identify(caller) | {"error": f"The key is {problem}."})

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
