"""What one request would meet on each worker, in seconds, from its pace, link and cache."""

from router.scheduling.cluster_state import ClusterState, WorkerState
from router.scheduling.placement import Demand

_BEHIND_AT_TTFT_SHARE = 1 / 4
"""Help starts well before a miss, since shorter prompts will still come and pass this one."""


class Forecast:
    def __init__(
        self, cluster: ClusterState, demand: Demand, prefill_pool: list[WorkerState]
    ) -> None:
        self.cached = cluster.cached_tokens(demand.short_hashes)
        self._tokens = demand.num_prefill_tokens
        self._slo = cluster.slo
        self.reply_tokens = min(
            cluster.reply_tokens, demand.total_tokens - demand.num_prefill_tokens
        )
        # While a prompt waits, streams end as well as begin, so not all of them will overlap.
        wait_s = min([worker.backlog_s for worker in prefill_pool], default=0)
        reply_s = cluster.reply_tokens * cluster.slo.itl_s
        self._overlap = reply_s / (reply_s + wait_s)

    def work_s(self, worker: WorkerState) -> float:
        return worker.cost_model.prefill_s(self.cached.get(worker, 0), self._tokens)

    def ttft_s(self, worker: WorkerState) -> float:
        return worker.backlog_s + self.work_s(worker) * worker.prefill_slowdown

    def cost_s(self, worker: WorkerState) -> float:
        """Its own wait, plus the wait that its work adds to whatever comes next."""
        return worker.backlog_s + 2 * self.work_s(worker) * worker.prefill_slowdown

    def step_s(self, worker: WorkerState) -> float:
        """Of the worker's streams and this one, with no prompt beside them."""
        own_s = (
            worker.cost_model.decode_sequence_s
            + worker.cost_model.decode_context_token_s * self._tokens
        )
        return (
            max(worker.decode_s, worker.cost_model.step_s + worker.all_decodes_s * self._overlap)
            + own_s
        )

    def transfer_s(self, worker: WorkerState) -> float:
        return worker.transfer_s(self._tokens - self.cached.get(worker, 0))

    def reply_s(self, worker: WorkerState) -> float:
        return self.transfer_s(worker) + self.reply_tokens * self.step_s(worker)

    def meets_itl(self, worker: WorkerState) -> bool:
        return self.step_s(worker) * worker.cost_model.tail_factor <= self._slo.itl_s

    def is_behind(self, worker: WorkerState) -> bool:
        """A worker with nothing to do is never behind, however long the prompt."""
        is_busy = bool(worker.load.num_prefills or worker.load.num_decodes)
        return is_busy and self.ttft_s(worker) > self._slo.ttft_s * _BEHIND_AT_TTFT_SHARE

    def is_link_too_slow(self, worker: WorkerState) -> bool:
        """The second token waits for the KV, and then for a step."""
        return self.transfer_s(worker) + self.step_s(worker) > self._slo.itl_s

    def is_new_part_small(self, holder: WorkerState, other: WorkerState) -> bool:
        """It fits one step, or costs less than the other worker would spend on the history."""
        room_s = holder.cost_model.prefill_budget_s(self._slo.itl_s, holder.decode_s)
        in_time_s = max(self._slo.ttft_s, self.ttft_s(other))
        is_small = self.work_s(holder) <= max(room_s, self.work_s(other) / 2)
        return is_small and self.ttft_s(holder) <= in_time_s
