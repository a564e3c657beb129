"""Counts the work that callers ask for, and the work that is done, by following each request."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

from phasesplit.core.step_cost import StepCostModel
from router.scheduling.choices import follows_first_choice
from router.scheduling.cluster_state import ClusterState
from router.scheduling.request import Request, RequestState

_LATE_TTFT_SHARE = 0.5
"""A request is late once it has waited in the queue for this share of the TTFT target."""


@dataclass
class Traffic:
    """Totals over a stretch of time."""

    duration_s: float = 0.0
    late_s: float = 0.0
    """The time during which a late request was in the queue."""
    arrivals: int = 0
    refusals: int = 0
    """Calls that were refused while the queue was late."""
    offered_prefill_s: float = 0.0
    """The time that a typical worker would need for the uncached prompt tokens that arrived."""
    served_prefill_s: float = 0.0
    """The same, for the prompts that were placed."""
    squared_prefill_s2: float = 0.0
    """The sum of the squares of the prompts' prefill times, which measures how uneven they are."""
    offered_tokens: float = 0.0
    """The tokens that would have been generated if no request had been late. A late request counts
    as a reply of the mean length, which is corrected as it runs, so this may be negative."""
    started_replies: int = 0
    """Requests that generated their first token, or their first since they were resumed."""
    generated_tokens: int = 0
    context_tokens: int = 0
    """The sum of the contexts from which those tokens were generated."""

    @classmethod
    def total(cls, parts: Iterable["Traffic"]) -> Self:
        parts = list(parts)
        return cls(*(sum(getattr(part, each.name) for part in parts) for each in fields(cls)))


@dataclass(slots=True)
class _Progress:
    """How much of one request has been counted. The times are what is left to count."""

    offered_prefill_s: float
    served_prefill_s: float
    counted_tokens: int
    tokens_counted_ahead: float = 0.0
    """Tokens that were counted as offered while it was late, and that it has yet to generate."""


class TrafficMeter:
    def __init__(self, cluster: ClusterState, now_s: float) -> None:
        self.late_request: Request | None = None
        """The oldest late request at the last sample, if any."""
        self.mean_reply_tokens = 0.0
        """The autoscaler sets this from its history."""
        self._cluster = cluster
        self._arrivals: list[Request] = []
        self._requests: dict[Request, _Progress] = {}
        self._refusals = 0
        self._sampled_s = now_s

    def record_arrival(self, request: Request) -> None:
        self._arrivals.append(request)

    def record_refusal(self) -> None:
        self._refusals += self.late_request is not None

    def sample(self, now_s: float, prefill_model: StepCostModel) -> Traffic:
        """Return the traffic since the last call. `prefill_model` is a typical worker's."""
        traffic = Traffic(now_s - self._sampled_s, 0, len(self._arrivals), self._refusals)
        for request in self._arrivals:
            tokens = len(request.prompt_ids)
            work_s = prefill_model.prefill_s(max(0, tokens - request.uncached_tokens), tokens)
            self._requests[request] = _Progress(work_s, work_s, len(request.resumed_ids))
            traffic.squared_prefill_s2 += min(work_s, self._cluster.slo.ttft_s) ** 2
        self._arrivals, self._refusals, self._sampled_s = [], 0, now_s

        self.late_request = None
        late_since_s = now_s - self._cluster.slo.ttft_s * _LATE_TTFT_SHARE
        for request, progress in list(self._requests.items()):
            _count(request, progress, traffic)
            if request.state is RequestState.INACTIVE:
                _count_ahead(0, progress, traffic)
                del self._requests[request]
            elif _waits_for_a_worker(request) and request.state_since_s < late_since_s:
                self.late_request = self.late_request or request
                # Estimate each request once. Otherwise a change in the mean would re-estimate
                # the whole queue in one sample.
                if not progress.tokens_counted_ahead:
                    reply_tokens = min(self.mean_reply_tokens, request.sampling.max_tokens)
                    _count_ahead(reply_tokens - len(request.tokens), progress, traffic)
        traffic.late_s = traffic.duration_s if self.late_request else 0
        return traffic


def _count(request: Request, progress: _Progress, traffic: Traffic) -> None:
    # One prompt keeps at most one worker busy, however long it is. So its work is spread over the
    # time that it takes, and a huge prompt does not call for workers that could not help with it.
    offered_s = min(progress.offered_prefill_s, traffic.duration_s)
    progress.offered_prefill_s -= offered_s
    traffic.offered_prefill_s += offered_s
    if request.attempt:
        served_s = min(progress.served_prefill_s, traffic.duration_s)
        progress.served_prefill_s -= served_s
        traffic.served_prefill_s += served_s
    new_tokens = len(request.tokens) - progress.counted_tokens
    if new_tokens and progress.counted_tokens == len(request.resumed_ids):
        traffic.started_replies += 1
    progress.counted_tokens += new_tokens
    traffic.offered_tokens += new_tokens
    _count_ahead(progress.tokens_counted_ahead - new_tokens, progress, traffic)
    traffic.generated_tokens += new_tokens
    traffic.context_tokens += new_tokens * request.length


def _count_ahead(tokens: float, progress: _Progress, traffic: Traffic) -> None:
    """Set how many of a request's future tokens count as offered already.

    They are not counted again when they are generated. Otherwise a queue that is being cleared
    would look like a rise in the load.
    """
    tokens = max(0, tokens)
    traffic.offered_tokens += tokens - progress.tokens_counted_ahead
    progress.tokens_counted_ahead = tokens


def _waits_for_a_worker(request: Request) -> bool:
    """False for those that wait for something that one more worker would not bring."""
    is_servable = request.unservable_since_s is None
    is_queued = request.state is RequestState.QUEUED
    return is_queued and is_servable and not follows_first_choice(request)
