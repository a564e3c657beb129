"""What the router knows of one connected worker: its load, its speed and its cache."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from phasesplit.core.events import Accepted, Ended, KvLink, KvReceived, Report, WorkerLoad
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import CacheRules, prompt_state_blocks
from phasesplit.core.step_cost import StepCostModel, StepLimits

SMOOTHING = 0.1
"""The weight of the newest measurement in an exponential moving average."""
_MAX_EXTRAPOLATION = 4
"""The most that a measured transfer wait is scaled up. Small transfers measure mostly latency."""
_MIN_BACKLOG_S = 0.02
"""A worker may have this much prefill waiting even if its steps are shorter, so that it does not
run out while the router is answering its report."""


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


@dataclass
class PendingPrefill:
    """A prompt in a worker's backlog."""

    tenant: bytes
    has_images: bool
    tokens: int
    """The uncached tokens that it had when it was placed."""
    remaining_tokens: int
    overtaking_tokens: Counter[bytes] = field(default_factory=Counter)
    """By tenant: the tokens of the shorter prompts that have been placed ahead of it."""


@dataclass
class LinkRate:
    """The transport over which a worker fetches from another, and its recent transfers' totals."""

    transport: str
    kv_bytes: float = 0.0
    took_s: float = 0.0

    @property
    def bytes_per_s(self) -> float:
        return self.kv_bytes / self.took_s if self.took_s else 0.0


@dataclass(eq=False)
class WorkerState:
    """A worker's last report, plus what the router has sent its way since."""

    name: str
    role: Role
    address: str
    total_blocks: int
    max_sequences: int
    warm_up_cost_model: StepCostModel = field(default_factory=StepCostModel)
    step_tokens: int = 2048
    rules: CacheRules = field(default_factory=CacheRules)
    limits: StepLimits = field(default_factory=StepLimits)
    borrowable_cores_ratio: float = 0.0
    """The CPU cores that it may borrow from idle workers, as a multiple of its own."""
    follower_ports: tuple[int, ...] = ()
    """Where its tensor-parallel ranks after the first serve their KV heads."""
    draining: bool = False
    reported: WorkerLoad = field(default_factory=WorkerLoad)
    reservations: dict[int, WorkerLoad] = field(default_factory=dict)
    """The load of each job that has been placed here and not yet accepted or refused, by attempt.
    """
    prefills: dict[int, PendingPrefill] = field(default_factory=dict)
    """The prompts that it has not finished, by attempt."""
    preempting: set[int] = field(default_factory=set)
    """The attempts that the router has preempted here, until the worker has freed their blocks."""
    borrowed_for: set[int] = field(default_factory=set)
    """The attempts for which it runs the other pool's phase, because that pool is overloaded."""
    failed_fetch_until_s: dict["WorkerState", float] = field(default_factory=dict)
    """The workers from which it recently failed to fetch KV, and when to try each again."""
    link_rates: dict[str, LinkRate] = field(default_factory=dict)
    """By the address of each worker that it has fetched KV from."""
    short_hashes: set[int] = field(default_factory=set)
    """The short hashes of the blocks in its prefix cache, and of the prompts that it is prefilling.
    """
    used_hashes: set[int] = field(default_factory=set)
    """The short hashes of the cached blocks that its sequences hold."""
    tier_hashes: set[int] = field(default_factory=set)
    """The short hashes in its KV tier. Workers that share a tier share this set."""
    tier_load_token_s: float = 0.0
    cached_blocks: int = 0
    cache_turnover: float = 0.0
    """Recent cache writes divided by the pool's size."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    _fetch_wait_s: float = 0.0
    _fetched_tokens: float = 1.0

    def __post_init__(self) -> None:
        self.pool = self.role
        """The role that it was started with."""
        self.cost_model = self.warm_up_cost_model
        self.capacity_tokens = self.rules.max_tokens(self.total_blocks)
        """The longest request that its KV pool can hold."""
        self.pool_tokens = self.total_blocks // self.rules.num_groups * BLOCK_TOKENS
        """The tokens that its pool holds in all layers. Without sliding windows, the same."""
        self.refresh()

    def refresh(self) -> None:
        """Recompute the derived values. They are cached because each placement reads every
        worker's."""
        load = self.reported
        if self.reservations:
            load = WorkerLoad._make(map(sum, zip(load, *self.reservations.values(), strict=True)))
        cost_model, limits = self.cost_model, self.limits
        self.load = load
        full_step_s = cost_model.decode_s(load.num_decodes, load.decode_context_tokens)
        self.all_decodes_s = full_step_s - cost_model.step_s
        """The time that its decodes add to a step, including those that have not started."""
        running_share = load.num_running_decodes / max(1, load.num_decodes)
        self.decode_s = cost_model.step_s + self.all_decodes_s * running_share
        """The time of a step with only its running decodes."""
        limit_s = limits.itl_s if load.num_running_decodes else limits.prefill_step_s
        prefill_budget_s = cost_model.prefill_budget_s(limit_s, self.decode_s)
        chunk_tokens = min(self.step_tokens, limits.prefill_tokens)
        chunk_s = min(prefill_budget_s, chunk_tokens * cost_model.prefill_token_s)
        self.prefill_slowdown = 1 + self.decode_s / chunk_s
        """Wall time per second of prefill work, given the decodes that share its steps."""
        self.max_backlog_tokens = max(chunk_s, _MIN_BACKLOG_S) / cost_model.prefill_token_s
        """The prompt tokens that keep it busy for one more step."""

    @property
    def best_cost_model(self) -> StepCostModel:
        """For each coefficient, the lower of its warm-up value and its current one."""
        return StepCostModel._make(map(min, self.cost_model, self.warm_up_cost_model))

    def transfer_s(self, tokens: int) -> float:
        """The predicted wait for a transfer to this worker after the prefill has finished."""
        return self._fetch_wait_s * min(tokens / self._fetched_tokens, _MAX_EXTRAPOLATION)

    def has_room(self, blocks: int, generates: bool) -> bool:
        load = self.load
        # Keep room for each decode to grow, so that a new one is not preempted a moment later.
        spare_blocks = load.num_decodes * self.rules.num_groups if generates else 0
        free_blocks = self.total_blocks - load.blocks - spare_blocks
        return load.sequences < self.max_sequences and blocks <= free_blocks

    def free_room(self) -> tuple[int, int]:
        """The sequence slots and the blocks that are left for new decodes."""
        load = self.load
        return (
            self.max_sequences - load.sequences,
            self.total_blocks - load.blocks - load.num_decodes * self.rules.num_groups,
        )

    def cached_blocks_of(self, short_hashes: Sequence[int]) -> int:
        """The length of the longest cached prefix that a prefill here could start from."""
        cached, blocks = self.short_hashes, len(short_hashes)
        if self.rules.num_full_groups:
            # Later blocks are evicted first, so bisection works.
            blocks = bisect.bisect(short_hashes, False, key=lambda each: each not in cached)
        return self.rules.resumable_blocks(
            lambda group, i: short_hashes[i] ^ group in cached, 0, blocks
        )

    def reusable_blocks_of(self, short_hashes: Sequence[int], start: int | None = None) -> int:
        """The same, with what it would load from its tier. `start` is `cached_blocks_of`."""
        stored, rules = self.tier_hashes, self.rules
        start = self.cached_blocks_of(short_hashes) if start is None else start
        if not stored:
            return start
        end = len(short_hashes)
        if rules.num_full_groups:
            # The tier deletes a prompt's first blocks first, so bisection alone could miss a gap.
            has_first = start < end and short_hashes[start] in stored
            stop = end if has_first else start
            end = bisect.bisect(short_hashes, False, start, stop, key=lambda h: h not in stored)
        end = rules.resumable_blocks(lambda g, i: short_hashes[i] ^ g in stored, start, end)
        recompute_s = self.cost_model.prefill_s(start * BLOCK_TOKENS, end * BLOCK_TOKENS)
        return end if (end - start) * BLOCK_TOKENS * self.tier_load_token_s < recompute_s else start

    def may_have_cached(self, short_hash: int) -> bool:
        """False if no cached prefix includes this block. A model with only windows can skip it."""
        return short_hash in self.short_hashes or not self.rules.num_full_groups

    def expect_cached(self, short_hashes: Sequence[int], prompt_tokens: int) -> None:
        """Count a prompt as cached here before it has been computed."""
        for group in range(self.rules.num_groups):
            first = self.rules.first_block(group, len(short_hashes) * BLOCK_TOKENS)
            self.short_hashes.update(_in_group(short_hashes[first:], group))
        if self.rules.has_state and 0 < (blocks := prompt_state_blocks(prompt_tokens)) <= len(
            short_hashes
        ):
            self.short_hashes.add(short_hashes[blocks - 1] ^ self.rules.state_group)

    def shared_blocks_of(self, short_hashes: Sequence[int], tokens: int) -> int:
        """The blocks of a prompt that its sequences already hold, which take no further room."""
        # The last token is always computed, so its block is never shared.
        blocks = min(self.cached_blocks_of(short_hashes), (tokens - 1) // BLOCK_TOKENS)
        firsts = (self.rules.first_block(g, tokens) for g in range(self.rules.num_groups))
        return sum(
            len(self.used_hashes.intersection(_in_group(short_hashes[first:blocks], group)))
            for group, first in enumerate(firsts)
        )

    def reserve(self, attempt_id: int, load: WorkerLoad) -> None:
        self.reservations[attempt_id] = load
        self.refresh()

    def cancel_reservation(self, attempt_id: int) -> None:
        self.reservations.pop(attempt_id, None)
        self.refresh()

    def record(self, report: Report) -> None:
        self.reported, self.cost_model = report.load, report.cost_model
        self.cached_blocks = report.cached_blocks
        self.short_hashes.difference_update(report.removed_hashes)
        self.short_hashes.update(report.idle_hashes, report.used_hashes)
        self.used_hashes.difference_update(report.removed_hashes, report.idle_hashes)
        self.used_hashes.update(report.used_hashes)
        for event in report.events:
            if isinstance(event, Accepted | Ended):
                self.reservations.pop(event.attempt_id, None)
            if isinstance(event, Ended):
                self.preempting.discard(event.attempt_id)
            if isinstance(event, KvReceived) and event.link:
                self._record_rate(event.kv_bytes, event.link)
        for attempt_id, prefill in self.prefills.items():
            if attempt_id not in self.reservations:
                prefill.remaining_tokens = report.backlog_tokens.get(attempt_id, 0)
                # Prompts that share a prefix are reported as one, perhaps under the later one.
                prefill.tokens = max(prefill.tokens, prefill.remaining_tokens)
        self.refresh()

    def record_fetch(self, tokens: int, waited_s: float) -> None:
        self._fetch_wait_s += (waited_s - self._fetch_wait_s) * SMOOTHING
        self._fetched_tokens += (max(1, tokens) - self._fetched_tokens) * SMOOTHING

    def _record_rate(self, kv_bytes: int, link: KvLink) -> None:
        rate = self.link_rates.get(link.source)
        if rate is None or rate.transport != link.transport:
            rate = self.link_rates[link.source] = LinkRate(link.transport)
        if kv_bytes:
            rate.kv_bytes = rate.kv_bytes * (1 - SMOOTHING) + kv_bytes
            rate.took_s = rate.took_s * (1 - SMOOTHING) + link.took_s


def _in_group(short_hashes: Sequence[int], group: int) -> Sequence[int]:
    """The short hashes under which a layer group caches these blocks."""
    return [each ^ group for each in short_hashes] if group else short_hashes
