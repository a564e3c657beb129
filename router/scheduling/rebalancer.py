"""Enters a placement in the ledger, and keeps the workers' rules and roles up to date."""

import logging
import math
from collections.abc import Callable

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.events import Command, WorkerLoad
from router.scheduling.cluster_state import ClusterState, Role, Slo, WorkerState
from router.scheduling.placement import Demand, Placement
from router.scheduling.policies import Policy, slo_with_defaults
from router.scheduling.policies.roles import WINDOW_S, DemandAverages

_TURNOVER_MEMORY = 1.0
"""In turnovers of the whole cluster's cache. Without it, a new worker would lag for ever."""

_log = logging.getLogger(__name__)


class Bookkeeper:
    def __init__(
        self,
        policy: Policy,
        configured: Slo,
        send: Callable[[str, Command], None],
        now_s: float,
    ) -> None:
        self.cluster = ClusterState(policy.allows_borrowing)
        self.role_changes = 0
        self._policy = policy
        self._asked = configured
        self._send = send
        self._averages = DemandAverages(now_s)
        self._kept_blocks = 0

    def add_worker(self, newcomer: WorkerState) -> None:
        cluster = self.cluster
        cluster.workers[newcomer.name] = newcomer
        cost_models = [worker.warm_up_cost_model for worker in cluster.workers.values()]
        cluster.slo = slo_with_defaults(self._asked, cost_models)
        limits = self._policy.step_limits(cluster.slo)
        for worker in cluster.workers.values():
            if worker is newcomer or worker.limits != limits:
                worker.limits = limits
                worker.refresh()
                self._send(worker.name, limits)

    def book(self, attempt_id: int, demand: Demand, placement: Placement) -> tuple[int, int]:
        """Promise both workers at once, so two requests never each hold what the other needs.

        Return the tokens that each should find in its cache.
        """
        prefill, decode, tokens = placement.prefill, placement.decode, demand.num_prefill_tokens
        cached = {
            w: w.cached_blocks_of(demand.short_hashes) * BLOCK_TOKENS for w in (prefill, decode)
        }
        start = min(cached[prefill], tokens - 1)
        prompt = WorkerLoad(
            blocks_for(tokens), 1, 1, tokens - start, prefill.cost_model.prefill_s(start, tokens)
        )
        if prefill is decode:
            prefill.reserve(
                attempt_id, prompt._replace(num_decodes=1, decode_context_tokens=tokens)
            )
        else:
            prefill.reserve(attempt_id, prompt)
            decode.reserve(
                attempt_id,
                WorkerLoad(prompt.blocks, 1, num_decodes=1, decode_context_tokens=tokens),
            )
        for worker in {prefill, decode} - {placement.redundant_copy_on}:
            kept_blocks = blocks_for(tokens - cached[worker])
            worker.cache_turnover += kept_blocks / worker.total_blocks
            self._kept_blocks += kept_blocks
        for worker in placement.borrowed:
            worker.borrowed_for.add(attempt_id)
        if most_tokens := max(cached.values()):
            self.cluster.record_prefix_branch(demand.short_hashes[most_tokens // BLOCK_TOKENS - 1])
        # At once, so that the same prompt follows it there and is computed only once.
        prefill.short_hashes.update(demand.short_hashes)
        self._averages.new_prefill_s += prompt.prefill_s
        return cached[prefill], cached[decode]

    def tick(self, now_s: float) -> None:
        workers = self.cluster.workers.values()
        turnovers = self._kept_blocks / max(1, sum(worker.total_blocks for worker in workers))
        self._kept_blocks = 0
        for worker in workers:
            worker.cache_turnover *= math.exp(-turnovers / _TURNOVER_MEMORY)
            cuts = worker.failed_fetch_until_s.items()
            worker.failed_fetch_until_s = {
                peer: until_s for peer, until_s in cuts if until_s > now_s
            }
        averages = self._averages
        averages.update(self.cluster, now_s)
        # A larger cluster has more to move, and each move changes less.
        is_steady = averages.steady_s >= WINDOW_S / max(1, len(workers) / 2)
        if is_steady and (mover := self._policy.worker_to_move(self.cluster, averages)):
            self._move(mover)

    def _move(self, worker: WorkerState) -> None:
        worker.role = Role.DECODE if worker.role is Role.PREFILL else Role.PREFILL
        worker.borrowed_for.clear()
        self._averages.borrowed_share[worker] = self._averages.steady_s = 0
        self.role_changes += 1
        _log.info("%s now has the role %s", worker.name, worker.role)
