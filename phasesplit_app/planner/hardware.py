"""The planner's description of one type of machine."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit_app.planner.overheads import cpu_worker_overheads
from phasesplit_app.planner.step_times import StepTimes
from phasesplit_app.simulation.cluster import STEP_NOISE, Machine, Overheads

MAX_KV_TOKENS = 100_000_000
GPU_STEP_TOKENS = 2048
USABLE_MEMORY_SHARE = 0.9
"""The share of a GPU's memory that the weights and the KV pool can have."""
GPU_LINK_BYTES_PER_S = 4e9
"""The default KV bandwidth of each GPU: the target of `make bench-cuda`."""
_TAIL_SIGMAS, _MAX_TAIL_FACTOR = 2.58, 2.0
"""A step cost model's `tail_factor` is the 99.5th percentile, up to this limit."""


class TimesSource(StrEnum):
    """Where a machine's step times come from."""

    PROFILE = "profile"
    CSV = "csv"
    ESTIMATE = "estimate"


@dataclass(frozen=True)
class Hardware:
    """One type of machine, which runs one worker.

    `kv_tokens` and `kv_token_bytes` are 0 if unknown, and the user must then give them. Most field
    names are keys of a saved plan, so they must not change.
    """

    name: str
    model: str
    step_times: StepTimes
    profiled_context_tokens: int
    step_tokens: int
    kv_tokens: int
    kv_token_bytes: int
    link_bytes_per_s: float
    price_per_hour: float
    tensor_parallel: int = 1
    max_model_len: float = math.inf
    serve_model: str = "MODEL"
    engine_flags: dict[str, str] = field(default_factory=dict)
    kv_windows: tuple[int, ...] = (0,)
    state_bytes: int = 0
    max_sequences: int = MAX_SEQUENCES
    step_times_source: TimesSource = TimesSource.PROFILE
    price_is_known: bool = False
    """Otherwise the price is 1 for each rank, and costs are in hours of one GPU or CPU worker."""
    cpu_threads: int = 0
    """The threads of all its ranks, or 0 if it computes on GPUs."""

    @property
    def description(self) -> str:
        return f"{self.tensor_parallel} x " * (self.tensor_parallel > 1) + self.name

    @property
    def capacity_tokens(self) -> int:
        """The longest request that its KV pool holds. With windows, it exceeds `kv_tokens`."""
        if not any(self.kv_windows):
            return self.kv_tokens
        rules = self._rules(self.step_tokens)
        return rules.max_tokens(blocks_for(self.kv_tokens) * rules.num_groups)

    def machine(self, step_tokens: int, instant_link: bool) -> Machine:
        byte_s = 0 if instant_link else 1 / self.link_bytes_per_s
        step_s, cost_model = self.step_times.step_s, self.step_times.cost_model(self.step_tokens)
        # A worker learns its margin for slow steps over thousands of them, more than a trial has.
        tail_factor = math.exp(_TAIL_SIGMAS * self.step_times.spread)
        tail_factor = min(max(tail_factor, cost_model.tail_factor), _MAX_TAIL_FACTOR)
        return Machine(
            step_s,
            cost_model._replace(tail_factor=tail_factor),
            self.kv_tokens,
            step_tokens,
            self.kv_token_bytes * byte_s,
            self._rules(step_tokens),
            self.state_bytes * byte_s,
            self.max_sequences,
            self._overheads(instant_link),
            math.sqrt(max(0, self.step_times.spread**2 - STEP_NOISE**2)),
        )

    def _overheads(self, instant_link: bool) -> Overheads:
        if not self.cpu_threads:
            return Overheads()  # The host has cores to spare, and works while the GPU does.
        overheads = cpu_worker_overheads(self.cpu_threads, self.kv_token_bytes)
        return overheads._replace(kv_chunk_s=0, kv_token_s=0) if instant_link else overheads

    def _rules(self, step_tokens: int) -> CacheRules:
        return CacheRules(self.kv_windows, self.state_bytes > 0, step_tokens)
