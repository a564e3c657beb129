"""The raw measurements of a load test, from which every metric is computed."""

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
    """When the schedule said to send it. `sent_s` is later if the generator fell behind."""
    sent_s: float | None = None
    first_token_s: float | None = None
    gaps_s: list[float] = field(default_factory=list)
    """Inter-token latencies (ITL): the time between each chunk and the one before it.

    A chunk may have several tokens, as with speculative decoding. It still adds one value.
    """
    ended_s: float | None = None
    """None while the request is open, or if the test was interrupted before it ended."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    counted_by_server: bool = False
    """False if the server reported no usage, so the token counts are estimates."""
    timing: Timing | None = None
    failure: FailureKind | None = None
    detail: str = ""
    turn: int = 0
    """Which turn of its conversation this is, from 1. It is 0 for an independent request."""

    @property
    def succeeded(self) -> bool:
        return not (self.failure or self.ended_s is None or self.first_token_s is None)

    @property
    def ttft_s(self) -> float:
        """Measured from the planned send time, which avoids coordinated omission."""
        return (self.first_token_s or 0) - self.planned_s

    @property
    def e2e_s(self) -> float:
        return (self.ended_s or 0) - self.planned_s

    @property
    def tpot_s(self) -> float | None:
        return sum(self.gaps_s) / max(1, self.output_tokens - 1) if self.gaps_s else None


@dataclass
class Run:
    """One pass through the workload, at one rate or concurrency."""

    rate: float | None
    """Requests per second. None at a fixed concurrency, or if all arrive at once."""
    concurrency: int | None
    records: list[RequestRecord] = field(default_factory=list)
    held_by_cap: int = 0
    """Requests that were sent late because the limit on open streams was reached."""
    harness_cpu_share: float = 0
    """The fraction of one core that the load generator used."""
    harness_delay_p99_s: float = 0
    """The load generator's event-loop lag, at p99."""
    interrupted: bool = False
    warm_up_requests: int = 0
    """Unmeasured turns that were sent first, so that the run began with its conversations live."""
    rate_shortfall: float | None = None
    """The share of `rate` that a fixed number of conversations could not send, from 0 to 1."""

    @property
    def name(self) -> str:
        if self.rate:
            return f"{self.rate:.3g} requests/s"
        return f"Concurrency {self.concurrency}" if self.concurrency else "All at once"
