"""What one request would meet on each worker, in seconds, from its pace, link and cache."""

from router.scheduling.cluster_state import Ledger, WorkerLoad
from router.scheduling.placement import Demand

_BEHIND_AT_TTFT_SHARE = 1 / 4
"""Help starts well before a miss, since shorter prompts will still come and pass this one."""


class Forecast:
    def __init__(self, ledger: Ledger, demand: Demand, prefillers: list[WorkerLoad]) -> None:
        self.cached = ledger.cached_tokens(demand.tags)
        self._tokens = demand.known_tokens
        self._objective = ledger.objective
        self.reply_tokens = min(ledger.reply_tokens, demand.total_tokens - demand.known_tokens)
        # While a prompt waits, streams end as well as begin, so not all of them will overlap.
        wait_s = min([worker.backlog_s for worker in prefillers], default=0)
        reply_s = ledger.reply_tokens * ledger.objective.token_gap_s
        self._overlap = reply_s / (reply_s + wait_s)

    def work_s(self, worker: WorkerLoad) -> float:
        return worker.pace.prompt_s(self.cached.get(worker, 0), self._tokens)

    def ttft_s(self, worker: WorkerLoad) -> float:
        return worker.backlog_s + self.work_s(worker) * worker.prompt_stretch

    def cost_s(self, worker: WorkerLoad) -> float:
        """Its own wait, plus the wait that its work adds to whatever comes next."""
        return worker.backlog_s + 2 * self.work_s(worker) * worker.prompt_stretch

    def step_s(self, worker: WorkerLoad) -> float:
        """Of the worker's streams and this one, with no prompt beside them."""
        own_s = worker.pace.stream_s + worker.pace.stream_token_s * self._tokens
        return (
            max(worker.decode_s, worker.pace.step_s + worker.all_streams_s * self._overlap) + own_s
        )

    def transfer_s(self, worker: WorkerLoad) -> float:
        return worker.transfer_s(self._tokens - self.cached.get(worker, 0))

    def reply_s(self, worker: WorkerLoad) -> float:
        return self.transfer_s(worker) + self.reply_tokens * self.step_s(worker)

    def keeps_pace(self, worker: WorkerLoad) -> bool:
        return self.step_s(worker) * worker.pace.jitter <= self._objective.token_gap_s

    def is_behind(self, worker: WorkerLoad) -> bool:
        """A worker with nothing to do is never behind, however long the prompt."""
        is_busy = bool(worker.load.prompts or worker.load.streams)
        return is_busy and self.ttft_s(worker) > self._objective.ttft_s * _BEHIND_AT_TTFT_SHARE

    def is_link_too_slow(self, worker: WorkerLoad) -> bool:
        """The second token waits for the KV, and then for a step."""
        return self.transfer_s(worker) + self.step_s(worker) > self._objective.token_gap_s

    def is_new_part_small(self, holder: WorkerLoad, other: WorkerLoad) -> bool:
        """It fits one step, or costs less than the other worker would spend on the history."""
        room_s = holder.pace.prompt_room_s(self._objective.token_gap_s, holder.decode_s)
        in_time_s = max(self._objective.ttft_s, self.ttft_s(other))
        is_small = self.work_s(holder) <= max(room_s, self.work_s(other) / 2)
        return is_small and self.ttft_s(holder) <= in_time_s
