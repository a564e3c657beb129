"""What a load test measured. Every figure is computed from these."""

from dataclasses import dataclass, field
from typing import Literal

from phasesplit import Timing

FailureKind = Literal[
    "too_long", "refused", "overloaded", "unavailable", "broken_stream", "timeout", "server_error"
]


@dataclass(slots=True)
class RequestRecord:
    """One request. Times are seconds from the start of its run."""

    asked_prompt_tokens: int
    asked_output_tokens: int
    planned_s: float
    sent_s: float | None = None
    first_token_s: float | None = None
    gaps_s: list[float] = field(default_factory=list)
    ended_s: float | None = None
    """None if the test was interrupted first."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    counted_by_server: bool = False
    timing: Timing | None = None
    failure: FailureKind | None = None
    detail: str = ""

    @property
    def succeeded(self) -> bool:
        return not (self.failure or self.ended_s is None or self.first_token_s is None)

    @property
    def ttft_s(self) -> float:
        """From the planned time, so that a client which falls behind cannot hide the wait."""
        return (self.first_token_s or 0) - self.planned_s

    @property
    def e2e_s(self) -> float:
        return (self.ended_s or 0) - self.planned_s

    @property
    def tpot_s(self) -> float | None:
        return sum(self.gaps_s) / max(1, self.output_tokens - 1) if self.gaps_s else None


@dataclass
class Run:
    """The workload, sent once."""

    rate: float | None
    """Requests a second. None at a fixed concurrency, or if all arrive at once."""
    concurrency: int | None
    records: list[RequestRecord] = field(default_factory=list)
    held_by_cap: int = 0
    """Requests that were due while the most allowed were open."""
    harness_cpu_share: float = 0
    harness_delay_p99_s: float = 0
    """How late the harness woke from short sleeps."""
    interrupted: bool = False

    @property
    def name(self) -> str:
        if self.rate:
            return f"{self.rate:.3g} a second"
        return f"{self.concurrency} at a time" if self.concurrency else "All at once"
