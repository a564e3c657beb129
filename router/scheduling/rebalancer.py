"""Moves a worker to the other pool when the policy finds the pools out of balance."""

import logging

from router.scheduling.cluster_state import ClusterState
from router.scheduling.policies import Policy
from router.scheduling.policies.roles import WINDOW_S, DemandAverages
from router.scheduling.worker_state import Role, WorkerState

_log = logging.getLogger(__name__)


class Rebalancer:
    def __init__(self, cluster: ClusterState, policy: Policy, now_s: float) -> None:
        self.role_changes = 0
        self._cluster = cluster
        self._policy = policy
        self._averages = DemandAverages(now_s)

    def tick(self, now_s: float) -> None:
        cluster, averages = self._cluster, self._averages
        averages.update(cluster, now_s)
        # A larger cluster waits less between moves: it needs more, and each changes less.
        is_steady = averages.steady_s >= WINDOW_S / max(1, len(cluster.workers) / 2)
        if worker := self._worker_for_empty_pool():
            self.switch_role(worker)
            _log.info(
                "%s now has the role %s, which no other worker has.", worker.name, worker.role
            )
        elif is_steady and (worker := self._policy.worker_to_move(cluster, averages)):
            self.switch_role(worker)
            _log.info(
                "%s now has the role %s, as prefill needs %.1f workers and decode %.1f.",
                *(worker.name, worker.role),
                *(averages.needed_workers[role] for role in (Role.PREFILL, Role.DECODE)),
            )

    def _worker_for_empty_pool(self) -> WorkerState | None:
        """A worker that left its pool, if that pool has since lost its last one."""
        cluster = self._cluster
        if len(cluster.serving) < 2 or (cluster.prefill_pool and cluster.decode_pool):
            return None
        return next((each for each in cluster.serving if each.role is not each.pool), None)

    def switch_role(self, worker: WorkerState) -> None:
        worker.role = Role.DECODE if worker.role is Role.PREFILL else Role.PREFILL
        worker.borrowed_for.clear()
        self._averages.borrowed_share[worker] = self._averages.steady_s = 0
        self.role_changes += 1
