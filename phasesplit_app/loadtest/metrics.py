"""The metrics of one run, and warnings about anything that makes them unreliable."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from phasesplit import Timing
from phasesplit_app.loadtest.records import RequestRecord, Run

STAGES = tuple(field.name for field in fields(Timing))
LATENCY_NAMES = {"ttft_s": "TTFT", "token_gap_s": "ITL", "tpot_s": "TPOT", "e2e_s": "End to end"}
"""Display names, by the key in saved results."""

MAX_RATE_SHORTFALL = 0.1
"""A run that falls further below its rate says nothing about that rate."""

_BUSY_CPU_SHARE = 0.9
_LATE_S = 0.02


@dataclass(frozen=True)
class Percentiles:
    """Each is None if there are no samples."""

    p50: float | None
    p90: float | None
    p99: float | None


@dataclass(frozen=True)
class RunMetrics:
    """Latencies and token counts cover only the requests that succeeded.

    The field names are keys of the saved JSON, so they must not change.
    """

    requests: int
    failed: int
    failures: dict[str, int]
    prompt_tokens: int
    output_tokens: int
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    ttft_s: Percentiles
    token_gap_s: Percentiles
    tpot_s: Percentiles
    e2e_s: Percentiles
    stages: dict[str, Percentiles]
    first_turn_ttft_s: Percentiles | None
    later_turn_ttft_s: Percentiles | None
    """These two are None unless the workload has conversations."""
    tokens_per_chunk: float | None
    prefix_hit_rate: float | None
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    warnings: list[str]


def percentiles(samples: Iterable[float]) -> Percentiles:
    values = np.fromiter(samples, float)
    found = np.percentile(values, [50, 90, 99]).tolist() if len(values) else [None] * 3
    return Percentiles(*found)


def latencies_s(run: Run) -> dict[str, list[float]]:
    good = [record for record in run.records if record.succeeded]
    return {
        "ttft_s": [record.ttft_s for record in good],
        "token_gap_s": [gap_s for record in good for gap_s in record.gaps_s],
        "tpot_s": [record.tpot_s for record in good if record.tpot_s is not None],
        "e2e_s": [record.e2e_s for record in good],
    }


def metrics_of(run: Run, price_per_hour: float | None = None) -> RunMetrics:
    ended = [record for record in run.records if record.ended_s is not None]
    good = [record for record in ended if record.succeeded]
    duration_s = max((record.ended_s or 0 for record in ended), default=0)
    prompt_tokens = sum(record.prompt_tokens for record in good)
    output_tokens = sum(record.output_tokens for record in good)
    cached = [record.cached_tokens for record in good if record.cached_tokens is not None]
    timings = [record.timing for record in good if record.timing]

    first_turns_s = percentiles(record.ttft_s for record in good if record.turn == 1)
    later_turns_s = percentiles(record.ttft_s for record in good if record.turn > 1)
    has_turns = any(record.turn for record in run.records)

    def cost_per_million(tokens: int) -> float | None:
        if price_per_hour is None or not tokens:
            return None
        return price_per_hour * duration_s / 3600 / tokens * 1e6

    return RunMetrics(
        requests=len(ended),
        failed=len(ended) - len(good),
        failures=dict(Counter(record.failure for record in ended if record.failure)),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        duration_s=duration_s,
        requests_per_s=len(good) / duration_s if duration_s else 0,
        output_tokens_per_s=output_tokens / duration_s if duration_s else 0,
        **{name: percentiles(samples) for name, samples in latencies_s(run).items()},
        stages={
            stage: percentiles(getattr(timing, stage) for timing in timings)
            for stage in (STAGES if timings else ())
        },
        first_turn_ttft_s=first_turns_s if has_turns else None,
        later_turn_ttft_s=later_turns_s if has_turns else None,
        tokens_per_chunk=output_tokens / _chunks(good) if good else None,
        prefix_hit_rate=sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        cost_per_million_tokens=cost_per_million(prompt_tokens + output_tokens),
        cost_per_million_output_tokens=cost_per_million(output_tokens),
        warnings=_failure_warnings(ended) + _harness_warnings(run) + _size_warnings(good),
    )


def _chunks(records: list[RequestRecord]) -> int:
    return sum(len(record.gaps_s) + 1 for record in records)


def _failure_warnings(records: list[RequestRecord]) -> list[str]:
    warnings = []
    for kind, count in Counter(record.failure for record in records if record.failure).items():
        detail = next(record.detail for record in records if record.failure == kind)
        warnings.append(f"{count} failed as {kind}. The first error: {detail}")
        if kind == "too_long":
            warnings.append("Nothing was truncated. See --prompt-scale and --skip-longer-than.")
    return warnings


def _harness_warnings(run: Run) -> list[str]:
    warnings = []
    if run.interrupted:
        unfinished = sum(record.ended_s is None for record in run.records)
        warnings.append(f"Interrupted. The metrics omit {unfinished} unfinished requests.")
    if run.held_by_cap:
        warnings.append(
            f"{run.held_by_cap} requests were sent late, at the limit on open streams. "
            "Their latency includes that wait."
        )
    if (shortfall := run.rate_shortfall or 0) > MAX_RATE_SHORTFALL:
        warnings.append(
            f"Requests were sent {shortfall:.0%} more slowly than the rate, because conversations "
            "were still waiting for replies or thinking. Raise --conversations (without it, "
            "--requests), or lower --think-time."
        )
    if run.harness_cpu_share > _BUSY_CPU_SHARE or run.harness_delay_p99_s > _LATE_S:
        warnings.append(
            f"The load generator was a bottleneck: it used {run.harness_cpu_share:.0%} of a core "
            f"and lagged {run.harness_delay_p99_s * 1e3:.0f} ms at p99. The measured latencies "
            "include that lag. Give it a core of its own, or lower the load."
        )
    return warnings


def _size_warnings(records: list[RequestRecord]) -> list[str]:
    warnings = []
    if uncounted := sum(not record.counted_by_server for record in records):
        warnings.append(
            f"The server gave no token counts for {uncounted} requests. "
            "The metrics assume the requested prompt length, and one token per chunk."
        )
    if short := sum(record.output_tokens < record.asked_output_tokens for record in records):
        warnings.append(
            f"{short} replies were shorter than requested. "
            "Either the server does not support ignore_eos, or they reached its context limit."
        )
    chunks, tokens = _chunks(records), sum(record.output_tokens for record in records)
    # A few tokens in a chunk are normal with speculative decoding. Whole replies are not.
    is_buffered = chunks < 1.5 * len(records) and tokens > 2 * chunks
    if is_buffered or chunks > 1.2 * tokens + len(records):
        warnings.append(
            f"{tokens:,} tokens came in {chunks:,} chunks, and ITL is timed between chunks."
            + " The server or a proxy may be buffering whole replies." * is_buffered
        )
    asked = sum(record.asked_prompt_tokens for record in records)
    counted = sum(record.prompt_tokens for record in records)
    # Allow 2%, and one token per request for a BOS that the server may add.
    if abs(counted - asked) > 0.02 * asked + len(records):
        warnings.append(
            f"The workload has about {asked:,} prompt tokens, and the server counted {counted:,}. "
            "The metrics use the server's count."
        )
    return warnings
