"""The planner's description of one type of machine."""

import math
from dataclasses import dataclass, field

from phasesplit.core.blocks import blocks_for
from phasesplit.core.cache_rules import CacheRules
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit_app.planner.step_times import StepTimeModel
from phasesplit_app.simulation.cluster import Machine

MAX_KV_TOKENS = 100_000_000


@dataclass(frozen=True)
class Hardware:
    """One type of machine, which runs one worker.

    `kv_tokens` and `kv_token_bytes` are 0 if unknown, and the user must then give them. Most field
    names are keys of a saved plan, so they must not change.
    """

    name: str
    model: str
    step_times: StepTimeModel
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
        return Machine(
            step_s,
            cost_model,
            self.kv_tokens,
            step_tokens,
            self.kv_token_bytes * byte_s,
            self._rules(step_tokens),
            self.state_bytes * byte_s,
            self.max_sequences,
        )

    def _rules(self, step_tokens: int) -> CacheRules:
        return CacheRules(self.kv_windows, self.state_bytes > 0, step_tokens)
