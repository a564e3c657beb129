"""Predicts one request's latencies on each worker, from its step cost model, load and cache."""

import math
from functools import cached_property

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from router.scheduling.backlog import tokens_ahead
from router.scheduling.cluster_state import ClusterState
from router.scheduling.placement import Demand
from router.scheduling.worker_state import WorkerState


class Forecast:
    def __init__(self, cluster: ClusterState, demand: Demand) -> None:
        self.cached = cluster.cached_tokens(demand.short_hashes)
        """The length of the prompt's cached prefix, for each worker that has one."""
        self._cluster, self._demand = cluster, demand
        self._tokens = demand.num_prefill_tokens
        self.reply_tokens = min(cluster.reply_tokens, demand.total_tokens - self._tokens)

    def work_s(self, worker: WorkerState) -> float:
        """The time to load or prefill the part of the prompt that the worker has not cached."""
        cached = start = self.cached.get(worker, 0)
        if worker.tier_hashes:
            blocks = worker.reusable_blocks_of(self._demand.short_hashes, cached // BLOCK_TOKENS)
            start = blocks * BLOCK_TOKENS
        load_s = (start - cached) * worker.tier_load_token_s if start > cached else 0
        return load_s + worker.cost_model.prefill_s(start, self._tokens)

    def ttft_s(self, worker: WorkerState) -> float:
        """The time from now to its first token, if the worker is sent the prompt."""
        work_s, load = self.work_s(worker), worker.load
        if load.prefill_tokens:
            ahead_tokens = tokens_ahead(self._cluster, worker, self._demand)
            work_s += load.prefill_s * ahead_tokens / load.prefill_tokens
        linear_s = work_s * worker.prefill_slowdown / self._speed_up(worker)
        return max(worker.cost_model.launch_floor_s, linear_s)

    def step_s(self, worker: WorkerState) -> float:
        """The time of a decode-only step on the worker, with this request added."""
        model = worker.cost_model
        own_s = model.decode_sequence_s + model.decode_context_token_s * self._tokens
        return model.step_s + worker.all_decodes_s + own_s

    def transfer_s(self, worker: WorkerState) -> float:
        return worker.transfer_s(self._tokens - self.cached.get(worker, 0))

    def reply_s(self, worker: WorkerState) -> float:
        return self.transfer_s(worker) + self.reply_tokens * self.step_s(worker)

    def itl_ratio(self, worker: WorkerState, max_tail_factor: float = math.inf) -> float:
        """Its ITL on the worker, as a share of the target. Above 1 is a miss."""
        tail_factor = min(worker.cost_model.tail_factor, max_tail_factor)
        return self.step_s(worker) * tail_factor / self._cluster.slo.itl_s

    def is_transfer_too_slow(self, worker: WorkerState) -> bool:
        """Whether the wait for the KV would make the second token miss the ITL target."""
        return self.transfer_s(worker) + self.step_s(worker) > self._cluster.slo.itl_s

    def _speed_up(self, worker: WorkerState) -> float:
        """The gain from the cores that a CPU worker can borrow, while their owners are idle."""
        if not worker.borrowable_cores_ratio:
            return 1.0
        idle_others = self._idle_workers - (not worker.load.sequences)
        idle_share = idle_others / max(1, len(self._cluster.workers) - 1)
        return 1 + worker.borrowable_cores_ratio * idle_share

    @cached_property
    def _idle_workers(self) -> int:
        return sum(not worker.load.sequences for worker in self._cluster.workers.values())
