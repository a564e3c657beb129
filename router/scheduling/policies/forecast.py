"""Predicts one request's latencies on each worker, from its step cost model, load and cache."""

from router.scheduling.cluster_state import ClusterState, WorkerState
from router.scheduling.placement import Demand

_BEHIND_AT_TTFT_SHARE = 1 / 4
"""A worker is behind once the predicted TTFT exceeds this share of the target.

The margin is wide because shorter prompts may still arrive and overtake this one.
"""


class Forecast:
    def __init__(
        self, cluster: ClusterState, demand: Demand, prefill_pool: list[WorkerState]
    ) -> None:
        self.cached = cluster.cached_tokens(demand.short_hashes)
        self._tokens = demand.num_prefill_tokens
        self._slo = cluster.slo
        self.reply_tokens = min(cluster.reply_tokens, demand.total_tokens - self._tokens)
        # The share of pending decodes that will run beside this one. Others end while it waits.
        wait_s = min([worker.backlog_s for worker in prefill_pool], default=0)
        reply_s = cluster.reply_tokens * cluster.slo.itl_s
        self._overlap = reply_s / (reply_s + wait_s)

    def work_s(self, worker: WorkerState) -> float:
        """The time to prefill the part of the prompt that the worker has not cached."""
        return worker.cost_model.prefill_s(self.cached.get(worker, 0), self._tokens)

    def ttft_s(self, worker: WorkerState) -> float:
        return worker.backlog_s + self.work_s(worker) * worker.prefill_slowdown

    def cost_s(self, worker: WorkerState) -> float:
        """The request's TTFT, plus the delay that its prefill adds to the next request."""
        return worker.backlog_s + 2 * self.work_s(worker) * worker.prefill_slowdown

    def step_s(self, worker: WorkerState) -> float:
        """The time of a decode-only step on the worker, with this request added."""
        model = worker.cost_model
        own_s = model.decode_sequence_s + model.decode_context_token_s * self._tokens
        return max(worker.decode_s, model.step_s + worker.all_decodes_s * self._overlap) + own_s

    def transfer_s(self, worker: WorkerState) -> float:
        return worker.transfer_s(self._tokens - self.cached.get(worker, 0))

    def reply_s(self, worker: WorkerState) -> float:
        return self.transfer_s(worker) + self.reply_tokens * self.step_s(worker)

    def meets_itl(self, worker: WorkerState) -> bool:
        return self.step_s(worker) * worker.cost_model.tail_factor <= self._slo.itl_s

    def is_behind(self, worker: WorkerState) -> bool:
        """Whether the TTFT target is at risk. An idle worker is never behind, however long the
        prompt."""
        is_busy = bool(worker.load.num_prefills or worker.load.num_decodes)
        return is_busy and self.ttft_s(worker) > self._slo.ttft_s * _BEHIND_AT_TTFT_SHARE

    def is_transfer_too_slow(self, worker: WorkerState) -> bool:
        """Whether the second token, which waits for the KV and then a step, would miss the ITL
        target."""
        return self.transfer_s(worker) + self.step_s(worker) > self._slo.itl_s

    def is_new_part_small(self, holder: WorkerState, other: WorkerState) -> bool:
        """Whether the uncached part fits in one step on `holder`, or takes half the time of
        `other`."""
        room_s = holder.cost_model.prefill_budget_s(self._slo.itl_s, holder.decode_s)
        in_time_s = max(self._slo.ttft_s, self.ttft_s(other))
        is_small = self.work_s(holder) <= max(room_s, self.work_s(other) / 2)
        return is_small and self.ttft_s(holder) <= in_time_s
