"""The Prometheus metrics of the whole cluster."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from phasesplit.v1.inference_pb2 import StatusResponse
from router.outputs.call_metrics import BUCKETS_S, KEY_TOKENS, OUTCOMES, CallMetrics, Histogram
from router.scheduling.dispatcher import Dispatcher

_BOUNDS = [*map(floatToGoString, BUCKETS_S), "+Inf"]


class Metrics(Collector):
    def __init__(
        self, calls: CallMetrics, dispatcher: Dispatcher, status: Callable[[], StatusResponse]
    ) -> None:
        self._calls = calls
        self._dispatcher = dispatcher
        self._status = status
        self._created = time.time()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._call_metrics()
        yield from self._key_metrics()
        yield from self._cluster_metrics()

    def _call_metrics(self) -> Iterator[Metric]:
        calls = self._calls
        for name, help_, label, histograms in (
            ("time_to_first_token", "TTFT, from arrival at the router.", "", {"": calls.ttft_s}),
            ("token_gap", "ITL: the time between two tokens of a stream.", "", {"": calls.itl_s}),
            ("stage", "The time of a finished reply in each stage.", "stage", calls.stages_s),
        ):
            yield self._histogram(f"phasesplit_{name}_seconds", help_, label, histograms)
        for name, help_, total in (
            ("prompt", "Prompt tokens of requests that got a token.", calls.tokens["prompt"]),
            ("cached", "Prompt tokens found in the prefix cache.", calls.tokens["cached"]),
            ("output", "Tokens generated.", calls.output_tokens),
        ):
            yield CounterMetricFamily(
                f"phasesplit_{name}_tokens", help_, total, created=self._created
            )
        for name, help_, label, totals in (
            ("requests", "Requests that have ended, or were refused.", "outcome", calls.outcomes),
            ("routes", "Requests, by the reason for their placement.", "reason", calls.routes),
        ):
            counter = CounterMetricFamily(f"phasesplit_{name}", help_, labels=[label])
            for value, total in totals.items():
                counter.add_metric([value], total, self._created)
            yield counter

    def _key_metrics(self) -> Iterator[Metric]:
        by_key = sorted(self._calls.by_key.items())
        requests = CounterMetricFamily(
            "phasesplit_key_requests",
            "Requests that have ended, or were refused, by key.",
            labels=["key", "outcome"],
        )
        for key_name, counts in by_key:
            for outcome in filter(counts.__contains__, OUTCOMES):
                requests.add_metric([key_name, outcome], counts[outcome])
        yield requests
        for name in KEY_TOKENS:
            help_ = f"The {name.replace('_', ' ')} of calls that have ended, by key."
            tokens = CounterMetricFamily(f"phasesplit_key_{name}", help_, labels=["key"])
            for key_name, counts in by_key:
                tokens.add_metric([key_name], counts[name])
            yield tokens

    def _histogram(
        self, name: str, help_: str, label: str, histograms: Mapping[str, Histogram]
    ) -> Metric:
        family = HistogramMetricFamily(name, help_, labels=[label] if label else [])
        for value, histogram in histograms.items():
            buckets = list(zip(_BOUNDS, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric([value] if label else [], buckets, histogram.sum_s)
            family.add_sample(f"{name}_created", {label: value} if label else {}, self._created)
        return family

    def _cluster_metrics(self) -> Iterator[Metric]:
        status, dispatcher = self._status(), self._dispatcher
        counts = dispatcher.cluster.counts
        for name, help_, total in (
            ("kv_bytes", "Bytes of KV transferred between workers.", dispatcher.kv_bytes),
            ("recoveries", "Resubmissions after a failure or preemption.", dispatcher.recoveries),
            ("role_changes", "Workers that changed pool.", dispatcher.rebalancer.role_changes),
            ("draft_tokens", "Speculative tokens that were verified.", counts.draft_tokens),
            ("accepted_draft_tokens", "Those that were right.", counts.accepted_draft_tokens),
            ("kv_tier_loaded_tokens", "Tokens loaded from the tier.", counts.kv_tier_loaded_tokens),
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
        for name, help_ in (
            ("size", "The workers that the pool should have."),
            ("min_size", "The pool's minimum size under autoscaling."),
            ("max_size", "The pool's maximum size under autoscaling."),
        ):
            gauge = GaugeMetricFamily(f"phasesplit_pool_{name}", help_, labels=["pool"])
            for pool in status.pools:
                gauge.add_metric([pool.name], getattr(pool, name))
            yield gauge
