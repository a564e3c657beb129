"""What the APIs count about their calls, and the request log.

These are plain numbers, not prometheus_client's metrics: one is updated for every token, and a
front end sends its increments to the scheduler, which adds them up.
"""

import itertools
import json
import logging
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from typing import Any

from pydantic_core import from_json, to_json

from phasesplit.core.errors import ERROR_CODES
from router.scheduling.placement import Reason
from router.scheduling.request import Request, RequestState

OUTCOMES = ("ok", "cancelled", *dict.fromkeys(each.outcome for each in ERROR_CODES.values()))
STAGES = {
    RequestState.QUEUED: "queue",
    RequestState.PREFILLING: "prefill",
    RequestState.TRANSFERRING: "transfer",
    RequestState.DECODING: "decode",
}
"""The public name of each state whose duration is reported."""
BUCKETS_S = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)
]
KEY_TOKENS = ("prompt_tokens", "cached_tokens", "output_tokens")
"""The counts of a log entry that are added up for each key name."""

_log = logging.getLogger("phasesplit.requests")
_RECENT_REQUESTS = 25


def without_other_keys(exposition: bytes, key_name: str) -> bytes:
    """Leave out other API keys' series. A key's name has no character that would be escaped."""
    own_label = f'{{key="{key_name}"'.encode()
    lines = exposition.splitlines(keepends=True)
    return b"".join(
        line for line in lines if own_label in line or not line.startswith(b"phasesplit_key_")
    )


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        """For each bucket, and not cumulative. The last is for values above every bound."""
        self.sum_s = 0.0

    def observe(self, value_s: float) -> None:
        self.counts[bisect_left(BUCKETS_S, value_s)] += 1
        self.sum_s += value_s


class CallMetrics:
    def __init__(self, logs: bool) -> None:
        self._logs = logs
        self.recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_REQUESTS)
        """The latest calls' log entries, newest first."""
        self._reset()

    def _reset(self) -> None:
        self.ttft_s, self.itl_s = Histogram(), Histogram()
        self.stages_s = {name: Histogram() for name in STAGES.values()}
        self.tokens = {"prompt": 0, "cached": 0}
        # Every series is there from the start, or an alert would miss its first rise.
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.routes = {reason.value: 0 for reason in Reason}
        self.by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each key name: its requests by outcome, and its `KEY_TOKENS`."""
        self.recent.clear()

    @property
    def output_tokens(self) -> int:
        """Each token is in one of the two histograms."""
        return sum(self.ttft_s.counts) + sum(self.itl_s.counts)

    def add_first_token(self, request: Request, ttft_s: float) -> None:
        self.ttft_s.observe(ttft_s)
        self.tokens["prompt"] += len(request.prompt_ids)
        self.tokens["cached"] += request.cached_tokens
        if route := request.route:
            self.routes[route.reason] += 1

    def count(self, outcome: str, key_name: str | None) -> None:
        """With `key_name` None, the request is counted under no key."""
        self.outcomes[outcome] += 1
        if key_name is not None:
            self.by_key[key_name][outcome] += 1

    def record(self, entry: dict[str, Any], key_name: str) -> None:
        """Count a finished call. `entry` must hold no text that the caller wrote."""
        self.count(entry["outcome"], key_name)
        self.recent.appendleft(entry)
        for name in KEY_TOKENS:
            self.by_key[key_name][name] += entry.get(name, 0)

    def log(self, entry: dict[str, Any]) -> None:
        if self._logs:
            _log.info(json.dumps(entry))

    def take(self) -> bytes:
        """Return everything that has been counted, for another process's `add`, and start anew."""
        histograms = [(each.counts, each.sum_s) for each in self._histograms()]
        taken = to_json((histograms, self._counters(), self.by_key, list(self.recent)))
        self._reset()
        return taken

    def add(self, taken: bytes) -> None:
        histograms, counters, by_key, recent = from_json(taken)
        for own, (counts, sum_s) in zip(self._histograms(), histograms, strict=True):
            own.counts = list(map(sum, zip(own.counts, counts, strict=True)))
            own.sum_s += sum_s
        for totals, increments in zip(self._counters(), counters, strict=True):
            for name, increment in increments.items():
                totals[name] += increment
        for key_name, increments in by_key.items():
            self.by_key[key_name].update(increments)
        if recent:
            entries = sorted([*reversed(self.recent), *reversed(recent)], key=lambda e: e["time"])
            self.recent.clear()
            self.recent.extendleft(entries)

    def snapshot(self) -> dict[str, Any]:
        """Running totals for the live page, which computes rates from their differences."""
        return {
            "buckets_s": BUCKETS_S,
            "ttft": list(itertools.accumulate(self.ttft_s.counts)),
            "token_gap": list(itertools.accumulate(self.itl_s.counts)),
            "prompt_tokens": self.tokens["prompt"],
            "cached_tokens": self.tokens["cached"],
            "output_tokens": self.output_tokens,
            "recent": list(self.recent),
        }

    def _histograms(self) -> list[Histogram]:
        return [self.ttft_s, self.itl_s, *self.stages_s.values()]

    def _counters(self) -> list[dict[str, int]]:
        return [self.tokens, self.outcomes, self.routes]
