"""Exports a call as OpenTelemetry spans: one for the call, and one under it for each stage.

They are made when the call ends, from the times that the request log has anyway. So a token costs
nothing more, and the workers and the scheduler know nothing of traces. The SDK sends them from a
thread, through a bounded queue that drops spans while the collector is down.
"""

import logging
import threading
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.outputs.call_metrics import STAGES

_CLOSE_TIMEOUT_S = 2.0
_MAX_HEADER_CHARS = 512
"""The W3C standard lets a longer `tracestate` be dropped."""

_CALL_ATTRIBUTES = {
    "id": "gen_ai.request.id",
    "choices": "gen_ai.request.n",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "output_tokens": "gen_ai.usage.completion_tokens",
    "seconds": "gen_ai.latency.e2e",
    "ttft_s": "gen_ai.latency.time_to_first_token",
    "queue_s": "gen_ai.latency.time_in_queue",
    "reason": "phasesplit.route_reason",
    **{
        name: f"phasesplit.{name}"
        for name in (
            *("api", "outcome", "error", "key", "client_request_id"),
            *("cached_tokens", "finish_reason", "recoveries"),
        )
    },
}
"""The attribute for each key of the request log. Those under `gen_ai` have vLLM's names."""
_STAGE_ATTRIBUTES = {
    "prefill": {"prefill_worker": "phasesplit.worker"},
    "transfer": {"kv_bytes": "phasesplit.kv_bytes"},
    "decode": {"decode_worker": "phasesplit.worker"},
}
_SERVER_FAULTS = ("overloaded", "unavailable", "internal")
"""The outcomes that mark a span as an error. By convention, a caller's mistake does not."""


class Tracer:
    def __init__(self, protocol: str, model: str) -> None:
        # The SDK's warnings quote a caller's bad headers, and some are written on the event loop.
        logging.getLogger("opentelemetry").setLevel(logging.ERROR)
        # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES go before the default name.
        resource = Resource.create({SERVICE_NAME: "phasesplit"})
        resource = resource.merge(OTELResourceDetector().detect())
        # Not the global provider, which belongs to the process: Ray may have its own.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
        self._tracer = self._provider.get_tracer("phasesplit")
        self._propagator = TraceContextTextMapPropagator()
        self._model = model

    def add_call(
        self,
        entry: Mapping[str, Any],
        headers: Mapping[str, str],
        began_s: float,
        submitted_s: float,
        stage_times_s: Mapping[str, float],
    ) -> str:
        """Trace a call that has just ended. Return the trace's id, or "" if it is not sampled.

        `entry` is its line in the request log, and the times are on the monotonic clock.
        """
        ended_ns, ended_s = time.time_ns(), time.monotonic()

        def wall_ns(time_s: float) -> int:
            return ended_ns - max(0, round((ended_s - time_s) * 1e9))

        headers = {name: text for name, text in headers.items() if len(text) <= _MAX_HEADER_CHARS}
        call = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {"gen_ai.response.model": self._model, **_attributes(entry, _CALL_ATTRIBUTES)},
            start_time=wall_ns(began_s),
        )
        if not call.is_recording():
            return ""
        # A request that was resubmitted has passed a stage twice. Its span has the total.
        under_call, start_s = set_span_in_context(call), submitted_s
        for stage in STAGES.values():
            if (spent_s := stage_times_s.get(f"{stage}_s")) is not None:
                attributes = _attributes(entry, _STAGE_ATTRIBUTES.get(stage, {}))
                span = self._tracer.start_span(
                    stage, under_call, attributes=attributes, start_time=wall_ns(start_s)
                )
                span.end(wall_ns(start_s := start_s + spent_s))
        if entry["outcome"] in _SERVER_FAULTS:
            call.set_status(StatusCode.ERROR, entry["error"])
        call.end(ended_ns)
        return format_trace_id(call.get_span_context().trace_id)

    def close(self) -> None:
        """Send the spans that still wait. The SDK alone would wait 30 s for a dead collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_TIMEOUT_S)


def _attributes(entry: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: entry[key] for key, name in names.items() if entry.get(key) is not None}


def _exporter(protocol: str) -> SpanExporter:
    """Each reads its endpoint, headers and certificates from the environment."""
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
