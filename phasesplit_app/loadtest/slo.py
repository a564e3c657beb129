"""Latency SLOs, and the checks that decide whether a run meets one."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from phasesplit_app.loadtest.metrics import LATENCY_NAMES, MAX_RATE_SHORTFALL, percentiles
from phasesplit_app.loadtest.records import RequestRecord, Run

# Splitwise (Patel et al., ISCA 2024): the slowdowns allowed at p50, p90 and p99.
SPLITWISE_SLOWDOWNS = {"ttft_s": (2, 3, 6), "tpot_s": (1.25, 1.5, 5), "e2e_s": (1.25, 1.5, 5)}


# These are part of each check's name in saved results and plans, so they must not change.
_SAVED_NAMES = {
    "ttft_s": "Time to first token",
    "token_gap_s": "Gap between tokens",
    "tpot_s": "Time per output token",
    "e2e_s": "End to end",
}
_MIN_TAIL_SAMPLES = 5
"""A percentile with fewer samples above it is mostly noise."""

FAILURES_CHECK = "Failed requests"
RATE_CHECK = "Shortfall from the rate"


class SloPreset(StrEnum):
    SPLITWISE = "splitwise"


@dataclass(frozen=True)
class IdleLatency:
    """The latency of a request alone on the server: the baseline for slowdowns."""

    prompt_tokens: int
    ttft_s: float
    tpot_s: float


@dataclass(frozen=True)
class SloCheck:
    """One measured value and its limit."""

    name: str
    measured: float | None
    limit: float
    unit: str

    @property
    def label(self) -> str:
        """The name as it is shown to people, such as "TTFT slowdown, p90"."""
        label = self.name.replace("over idle", "slowdown")
        for key, saved_name in _SAVED_NAMES.items():
            label = label.replace(saved_name, LATENCY_NAMES[key])
        return label

    @property
    def met(self) -> bool:
        return self.measured is not None and self.measured <= self.limit

    @property
    def ratio(self) -> float:
        """The measured value divided by the limit. Above 1 is a miss."""
        if self.measured is None or not self.limit:
            return 0 if self.met else math.inf
        return self.measured / self.limit


@dataclass(frozen=True)
class SloSpec:
    """The limits that a run must stay within. Any failed request also misses the SLO."""

    ttft_s: float | None = None
    """Limit on p90 TTFT."""
    token_gap_s: float | None = None
    """Limit on p99 ITL."""
    idle: tuple[IdleLatency, ...] = ()
    """Baselines, shortest prompt first. If there are any, SPLITWISE_SLOWDOWNS apply as well."""

    def __bool__(self) -> bool:
        return bool(self.ttft_s or self.token_gap_s or self.idle)

    def checks(self, run: Run) -> list[SloCheck]:
        """Return the check on failed requests, then one for each limit that applies."""
        good = [record for record in run.records if record.succeeded]
        failed = sum(record.failure is not None for record in run.records)
        checks = [SloCheck(FAILURES_CHECK, failed, 0, "")]
        ttft_s = percentiles(record.ttft_s for record in good).p90
        if self.ttft_s and ttft_s is not None:
            checks.append(SloCheck("Time to first token, p90", ttft_s, self.ttft_s, "s"))
        gap_s = percentiles(gap_s for record in good for gap_s in record.gaps_s).p99
        # A buffered reply arrives in one chunk and has no ITL. It must miss this limit.
        if self.token_gap_s and any(record.output_tokens > 1 for record in good):
            checks.append(SloCheck("Gap between tokens, p99", gap_s, self.token_gap_s, "s"))
        slowdowns = [self._slowdowns(record) for record in good] if self.idle else []
        for name, limits in SPLITWISE_SLOWDOWNS.items():
            measured = vars(percentiles(each[name] for each in slowdowns if name in each))
            checks += [
                SloCheck(f"{_SAVED_NAMES[name]} over idle, {rank}", value, limit, "x")
                for (rank, value), limit in zip(measured.items(), limits, strict=True)
                if value is not None
            ]
        if run.rate_shortfall is not None:
            percents = 100 * run.rate_shortfall, 100 * MAX_RATE_SHORTFALL
            checks.append(SloCheck(RATE_CHECK, *percents, "%"))
        return checks

    def sample_warnings(self, run: Run) -> list[str]:
        """Warn of each limit on a percentile that only a handful of samples decide."""
        good = [record for record in run.records if record.succeeded]
        gaps = sum(len(record.gaps_s) for record in good)
        limits = [
            ("TTFT at p90", 10, len(good), self.ttft_s),
            ("ITL at p99", 1, gaps, self.token_gap_s),
            ("Each slowdown at p99", 1, len(good), self.idle),
        ]
        return [
            f"{name} rests on only {samples:,} samples, so a few slow ones decide it. "
            f"Raise --requests until there are {_MIN_TAIL_SAMPLES * 100 // tail_percent}."
            for name, tail_percent, samples, limit in limits
            if limit and 0 < samples * tail_percent < _MIN_TAIL_SAMPLES * 100
        ]

    def met_by(self, run: Run) -> bool:
        return not run.interrupted and all(check.met for check in self.checks(run))

    def _slowdowns(self, record: RequestRecord) -> dict[str, float]:
        """Divide a request's latencies by those of an equally long request on an idle server."""
        lengths, ttfts_s, tpots_s = zip(*(vars(point).values() for point in self.idle), strict=True)
        later_tokens = record.output_tokens - 1
        ttft_s = float(np.interp(record.prompt_tokens, lengths, ttfts_s))
        # TPOT grows with the context, which on average includes half of the output.
        tpot_s = float(np.interp(record.prompt_tokens + later_tokens / 2, lengths, tpots_s))
        slowdowns = {
            "ttft_s": record.ttft_s / ttft_s,
            "e2e_s": record.e2e_s / (ttft_s + later_tokens * tpot_s),
        }
        if record.tpot_s is not None and tpot_s:
            slowdowns["tpot_s"] = record.tpot_s / tpot_s
        return slowdowns
