"""Prometheus metrics, the request log, and the recent requests that the live page shows."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from phasesplit.core.errors import ERROR_CODES
from phasesplit.v1.inference_pb2 import StatusResponse
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.placement import Reason
from router.scheduling.request import RequestState

OUTCOMES = ("ok", "cancelled", *dict.fromkeys(each.outcome for each in ERROR_CODES.values()))
STAGES = {
    RequestState.QUEUED: "queue",
    RequestState.PREFILLING: "prefill",
    RequestState.TRANSFERRING: "transfer",
    RequestState.DECODING: "decode",
}
"""The public name of each state whose duration is reported."""

_log = logging.getLogger("phasesplit.requests")
_RECENT_REQUESTS = 25
_BUCKETS_S = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)
]


class Metrics(Collector):
    def __init__(
        self, dispatcher: Dispatcher, status: Callable[[], StatusResponse], logs: bool
    ) -> None:
        self._logs = logs
        self.registry = registry = CollectorRegistry()
        self._dispatcher = dispatcher
        self._status = status
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_REQUESTS)

        def histogram(name: str, help_: str, *labels: str) -> Histogram:
            return Histogram(
                name, help_, labels, "phasesplit", "", "seconds", registry, None, _BUCKETS_S
            )

        def counter(name: str, help_: str, *labels: str) -> Counter:
            return Counter(name, help_, labels, "phasesplit", registry=registry)

        self.ttft_s = histogram("time_to_first_token", "TTFT, from arrival at the router.")
        self.itl_s = histogram("token_gap", "ITL: the time between two tokens of a stream.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that got a token.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.output_tokens = counter("output_tokens", "Tokens generated.")
        stages_s = histogram("stage", "The time of a finished reply in each stage.", "stage")
        self.stages_s = {state: stages_s.labels(name) for state, name in STAGES.items()}
        requests = counter("requests", "Requests that have ended, or were refused.", "outcome")
        # Every series is there from the start, or an alert would miss its first rise.
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        routes = counter("routes", "Requests, by the reason for their placement.", "reason")
        self.routes = {reason: routes.labels(reason) for reason in Reason}
        registry.register(self)
        ProcessCollector(registry=registry)

    def count(self, outcome: str) -> None:
        self._requests[outcome].inc()

    def record(self, entry: dict[str, Any]) -> None:
        """Count and log a finished call. `entry` must hold no text that the caller wrote."""
        self.count(entry["outcome"])
        self._recent.appendleft(entry)
        if self._logs:
            _log.info(json.dumps(entry))

    def collect(self) -> Iterator[Metric]:
        status, dispatcher = self._status(), self._dispatcher
        for name, help_, total in (
            ("kv_bytes", "Bytes of KV transferred between workers.", dispatcher.kv_bytes),
            ("recoveries", "Resubmissions after a failure or preemption.", dispatcher.recoveries),
            ("role_changes", "Workers that changed pool.", dispatcher.rebalancer.role_changes),
        ):
            yield CounterMetricFamily(f"phasesplit_{name}", help_, total)
        for name, help_, level in (
            ("queued_requests", "Requests that wait for a worker.", status.queued),
            (
                "pending_prompt_tokens",
                "Tokens that wait for prefill.",
                status.pending_prompt_tokens,
            ),
            ("predicted_wait_seconds", "The time to prefill them all.", status.predicted_wait_s),
            (
                "split_ratio",
                "The share of recent prompt tokens that was split.",
                status.split_share,
            ),
        ):
            yield GaugeMetricFamily(f"phasesplit_{name}", help_, level)
        for name, help_ in (
            ("ready", "1 if it takes requests."),
            ("running", "Requests that hold blocks on it."),
            ("used_blocks", "KV blocks in use."),
            ("cached_blocks", "KV blocks that are only kept for reuse."),
            ("borrowed", "1 if it is running the other pool's phase."),
            ("total_blocks", "KV blocks in its pool."),
        ):
            gauge = GaugeMetricFamily(f"phasesplit_worker_{name}", help_, labels=("worker", "role"))
            for worker in status.workers:
                value = worker.state == "ready" if name == "ready" else getattr(worker, name)
                gauge.add_metric((worker.name, worker.role), value)
            yield gauge

    def snapshot(self) -> dict[str, Any]:
        """Running totals for the live page, which computes rates from their differences."""

        def values(metric: Collector, suffix: str) -> list[float]:
            (family,) = metric.collect()
            return [sample.value for sample in family.samples if sample.name.endswith(suffix)]

        return {
            "buckets_s": _BUCKETS_S,
            "ttft": values(self.ttft_s, "_bucket"),
            "token_gap": values(self.itl_s, "_bucket"),
            "prompt_tokens": values(self.prompt_tokens, "_total")[0],
            "cached_tokens": values(self.cached_tokens, "_total")[0],
            "output_tokens": values(self.output_tokens, "_total")[0],
            "kv_bytes": self._dispatcher.kv_bytes,
            "recent": list(self._recent),
        }
