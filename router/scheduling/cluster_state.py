"""What the routing policies see: the connected workers, the queue's load and the SLO."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from phasesplit.core.events import NO_COUNTS, Report
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from router.scheduling.worker_state import SMOOTHING, LinkRate, Role, WorkerState

_MAX_TRACKED_BRANCHES = 65_536


class Slo(NamedTuple):
    """The latency targets. 0 means that the router chooses one from the workers' step times."""

    ttft_s: float = 0.0
    itl_s: float = 0.0


class QueueLoad(NamedTuple):
    """What waits in the router's queue."""

    requests: int = 0
    tokens: int = 0
    """Their prompt tokens that were cached on no worker at arrival."""
    tenants: int = 0


class ClusterState:
    def __init__(self, allows_borrowing: bool, configured_slo: Slo) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.allows_borrowing = allows_borrowing
        """Whether the policy may give a worker the other pool's phase."""
        self.configured_slo = configured_slo
        self.slo = Slo()
        """The configured SLO, with its defaults filled in once there are workers."""
        self.queued = QueueLoad()
        self.reply_tokens = 128.0
        """The mean length of recent replies."""
        self.prefix_branch_counts: OrderedDict[int, int] = OrderedDict()
        """By a block's short hash: how many recent prompts' cache hits ended at that block."""
        self.new_prefill_s = 0.0
        """The prefill work that has been placed since the last tick."""
        self.new_cached_blocks = 0
        """The cache writes that have been placed since the last tick."""
        self.counts = NO_COUNTS
        """The totals of every worker that has been connected."""
        self._tiers: WeakValueDictionary[str, set[int]] = WeakValueDictionary()

    def record(self, worker: WorkerState, report: Report) -> None:
        worker.record(report)
        if report.counts is not NO_COUNTS:
            self.counts = self.counts.plus(report.counts)
        if tier := report.tier:
            worker.tier_hashes = self._tiers.setdefault(tier.tier_id, worker.tier_hashes)
            worker.tier_hashes.difference_update(tier.removed_hashes)
            worker.tier_hashes.update(tier.added_hashes)
            worker.tier_load_token_s = tier.load_token_s

    def tick(self, now_s: float) -> None:
        """Age the statistics that only count for a while."""
        workers = self.workers.values()
        turnover = self.new_cached_blocks / max(1, sum(worker.total_blocks for worker in workers))
        self.new_prefill_s, self.new_cached_blocks = 0.0, 0
        for worker in workers:
            # Old writes fade as the cluster's cache is replaced, so a new worker can catch up.
            worker.cache_turnover *= math.exp(-turnover)
            failures = worker.failed_fetch_until_s.items()
            worker.failed_fetch_until_s = {peer: end_s for peer, end_s in failures if end_s > now_s}

    @property
    def serving(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if not worker.draining]

    @property
    def prefill_pool(self) -> list[WorkerState]:
        return self._pool(without=Role.DECODE)

    @property
    def decode_pool(self) -> list[WorkerState]:
        return self._pool(without=Role.PREFILL)

    @property
    def capacity_tokens(self) -> int:
        """The longest request that can be served, or 0 if none can.

        Without borrowing it must fit in both pools, because a resubmitted request prefills its
        output too.
        """
        pools = [self.serving] if self.allows_borrowing else [self.prefill_pool, self.decode_pool]
        return min(max([worker.capacity_tokens for worker in pool], default=0) for pool in pools)

    @property
    def pending_prompt_tokens(self) -> int:
        """The prompt tokens that wait to be computed, in the queue and on the workers."""
        return self.queued.tokens + sum(each.load.prefill_tokens for each in self.workers.values())

    @property
    def predicted_wait_s(self) -> float:
        """The time that the prefill pool needs for its backlog and the whole queue."""
        if not (pool := self.prefill_pool or self.serving):
            return 0.0
        requests, tokens, _ = self.queued
        mean_tokens = max(1, tokens // max(1, requests))
        prompts_per_s = sum(
            1 / (each.cost_model.prefill_s(0, mean_tokens) * each.prefill_slowdown) for each in pool
        )
        backlog_s = sum(each.load.prefill_s * each.prefill_slowdown for each in pool) / len(pool)
        return backlog_s + requests / prompts_per_s

    def kv_links(self) -> list[tuple[WorkerState, WorkerState, LinkRate]]:
        """Each sender and receiver between which KV has moved."""
        by_address = {worker.address: worker for worker in self.workers.values()}
        return [
            (by_address[address], receiver, rate)
            for receiver in self.workers.values()
            for address, rate in receiver.link_rates.items()
            if address in by_address
        ]

    def is_connected(self, worker: WorkerState) -> bool:
        """False once it has left, even if a restarted worker has its name."""
        return self.workers.get(worker.name) is worker

    def is_serving(self, worker: WorkerState) -> bool:
        return self.is_connected(worker) and not worker.draining

    def cached_tokens(self, short_hashes: Sequence[int]) -> dict[WorkerState, int]:
        """The length of a prompt's cached prefix on each worker that has one."""
        found: dict[WorkerState, int] = {}
        blocks, last_hit, first_miss = 0, None, None
        for worker in self.workers.values() if short_hashes else ():
            # Skip the search if it has the same prefix as the last worker, such as a system prompt.
            is_same = last_hit in worker.short_hashes and first_miss not in worker.short_hashes
            if not (is_same and worker.rules.is_full_attention):
                if not worker.may_have_cached(short_hashes[0]):
                    continue
                if not (own_blocks := worker.cached_blocks_of(short_hashes)):
                    continue
                blocks = own_blocks
                last_hit = short_hashes[blocks - 1]
                first_miss = short_hashes[blocks] if blocks < len(short_hashes) else None
            found[worker] = blocks * BLOCK_TOKENS
        return found

    def max_cached_tokens(self, short_hashes: Sequence[int]) -> int:
        """The most of a prompt that any worker has in its prefix cache, or would load."""
        blocks = 0
        for worker in self.workers.values():
            if blocks < len(short_hashes) and worker.may_have_cached(short_hashes[blocks]):
                blocks = max(blocks, worker.cached_blocks_of(short_hashes))
            if worker.tier_hashes:
                blocks = max(blocks, worker.reusable_blocks_of(short_hashes))
        return blocks * BLOCK_TOKENS

    def record_prefix_branch(self, short_hash: int) -> None:
        self.prefix_branch_counts[short_hash] = self.prefix_branch_counts.pop(short_hash, 0) + 1
        if len(self.prefix_branch_counts) > _MAX_TRACKED_BRANCHES:
            self.prefix_branch_counts.popitem(last=False)

    def record_reply(self, tokens: int) -> None:
        self.reply_tokens += (tokens - self.reply_tokens) * SMOOTHING

    def _pool(self, without: Role) -> list[WorkerState]:
        workers = self.workers.values()
        return [worker for worker in workers if worker.role is not without and not worker.draining]
