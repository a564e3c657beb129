"""Keeps the cluster's SLO current, and sends each worker the step limits that follow from it."""

from collections.abc import Callable

from phasesplit.core.events import Command
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.policies import Policy, slo_with_defaults
from router.scheduling.worker_state import WorkerState

_UPDATE_RATIO = 1.5
"""A default SLO is updated when the step times call for one that differs by this factor."""


class SloUpdater:
    def __init__(
        self, cluster: ClusterState, policy: Policy, send: Callable[[str, Command], None]
    ) -> None:
        self._cluster = cluster
        self._policy = policy
        self._send = send

    def worker_joined(self, new: WorkerState) -> None:
        self._set(slo_with_defaults(self._cluster), new)

    def tick(self) -> None:
        """Fit a default SLO to real steps. A warm-up on a busy machine makes it too loose."""
        if self._cluster.workers:
            slo = slo_with_defaults(self._cluster)
            pairs = zip(slo, self._cluster.slo, strict=True)
            if any(max(pair) > min(pair) * _UPDATE_RATIO for pair in pairs):
                self._set(slo)

    def _set(self, slo: Slo, new: WorkerState | None = None) -> None:
        self._cluster.slo = slo
        for worker in self._cluster.workers.values():
            limits = self._policy.step_limits(slo, worker.warm_up_cost_model)
            if worker is new or worker.limits != limits:
                worker.limits = limits
                worker.refresh()
                self._send(worker.name, limits)
