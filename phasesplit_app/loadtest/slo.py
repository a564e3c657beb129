"""Latency objectives, and whether a run meets one."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from phasesplit_app.loadtest.metrics import LATENCY_NAMES, percentiles
from phasesplit_app.loadtest.records import RequestRecord, Run

# Splitwise (Patel et al., ISCA 2024): the slowdowns allowed at p50, p90 and p99.
SPLITWISE_SLOWDOWNS = {"ttft_s": (2, 3, 6), "tpot_s": (1.25, 1.5, 5), "e2e_s": (1.25, 1.5, 5)}


class SloPreset(StrEnum):
    SPLITWISE = "splitwise"


@dataclass(frozen=True)
class IdleLatency:
    """A request that had the server to itself."""

    prompt_tokens: int
    ttft_s: float
    tpot_s: float


@dataclass(frozen=True)
class SloCheck:
    name: str
    measured: float | None
    limit: float
    unit: str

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
    ttft_s: float | None = None
    """At p90."""
    token_gap_s: float | None = None
    """At p99."""
    idle: tuple[IdleLatency, ...] = ()
    """If there are any, Splitwise's slowdowns over these apply. Shortest prompt first."""

    def __bool__(self) -> bool:
        return bool(self.ttft_s or self.token_gap_s or self.idle)

    def checks(self, run: Run) -> list[SloCheck]:
        good = [record for record in run.records if record.succeeded]
        failed = sum(record.failure is not None for record in run.records)
        checks = [SloCheck("Failed requests", failed, 0, "")]
        ttft_s = percentiles(record.ttft_s for record in good).p90
        if self.ttft_s and ttft_s is not None:
            checks.append(SloCheck("Time to first token, p90", ttft_s, self.ttft_s, "s"))
        gap_s = percentiles(gap_s for record in good for gap_s in record.gaps_s).p99
        # Replies that came whole have no gaps, and must not pass for steady streams.
        if self.token_gap_s and any(record.output_tokens > 1 for record in good):
            checks.append(SloCheck("Gap between tokens, p99", gap_s, self.token_gap_s, "s"))
        slowdowns = [self._slowdowns(record) for record in good] if self.idle else []
        for name, limits in SPLITWISE_SLOWDOWNS.items():
            measured = vars(percentiles(each[name] for each in slowdowns if name in each))
            checks += [
                SloCheck(f"{LATENCY_NAMES[name]} over idle, {rank}", value, limit, "x")
                for (rank, value), limit in zip(measured.items(), limits, strict=True)
                if value is not None
            ]
        return checks

    def met_by(self, run: Run) -> bool:
        return not run.interrupted and all(check.met for check in self.checks(run))

    def _slowdowns(self, record: RequestRecord) -> dict[str, float]:
        lengths, ttfts_s, tpots_s = zip(*(vars(point).values() for point in self.idle), strict=True)
        later_tokens = record.output_tokens - 1
        ttft_s = float(np.interp(record.prompt_tokens, lengths, ttfts_s))
        # A token's time grows with the context, which on average has half of the reply.
        tpot_s = float(np.interp(record.prompt_tokens + later_tokens / 2, lengths, tpots_s))
        slowdowns = {
            "ttft_s": record.ttft_s / ttft_s,
            "e2e_s": record.e2e_s / (ttft_s + later_tokens * tpot_s),
        }
        if record.tpot_s is not None and tpot_s:
            slowdowns["tpot_s"] = record.tpot_s / tpot_s
        return slowdowns
