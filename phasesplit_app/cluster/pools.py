"""The workers of a server, and which of them to start and stop when a pool is resized."""

import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from phasesplit_app.cluster.resources import ActorResources
from router.scheduling.autoscaling.decision import Sizes
from router.scheduling.worker_state import Role
from router.workers.spec import State

if TYPE_CHECKING:
    from phasesplit_app.cluster.supervisor import WorkerSupervisor

StartWorker = Callable[[str, Role, ActorResources | None], "WorkerSupervisor"]

_log = logging.getLogger(__name__)


class WorkerPools:
    def __init__(self, start_worker: StartWorker, announce: Callable[[str], None]) -> None:
        self.workers: dict[str, WorkerSupervisor] = {}
        """Oldest first."""
        self.router_states: Mapping[str, State] = {}
        self._start_worker = start_worker
        self._announce = announce
        self._numbers = {role: itertools.count() for role in Role}
        self._last_logged: dict[str, str] = {}

    def state_of(self, name: str) -> State:
        return self.router_states.get(name, "starting")

    def add(self, role: Role, resources: ActorResources | None = None) -> str:
        name = f"{role}-{next(self._numbers[role])}"
        self.workers[name] = self._start_worker(name, role, resources)
        return name

    def resize(
        self, sizes: Sizes, exempt: Collection[str] = (), outdated: Collection[str] = ()
    ) -> None:
        """Bring each pool to its size: mark surplus or unhealthy workers, and start new ones.

        Those that are `exempt` are neither counted nor marked.
        """
        for role, size in sizes.items():
            pool = [n for n, w in self.workers.items() if w.spec.role is role and n not in exempt]
            healthy = [n for n in pool if self.state_of(n) in ("ready", "starting", "connecting")]
            # Prefer to keep ready workers, then those that need no restart, and then the oldest.
            kept = sorted(healthy, key=lambda n: (self.state_of(n) != "ready", n in outdated))
            for name in pool:
                self.workers[name].set_leaving(name not in kept[:size])
            for _ in range(size - len(kept)):
                self.add(role)

    def remove_drained(self) -> None:
        """Stop each worker that is marked as leaving, once it has no requests left."""
        for name, worker in list(self.workers.items()):
            if worker.spec.leaving and self.state_of(name) not in ("ready", "draining"):
                self.workers.pop(name).task.cancel()
                self._last_logged.pop(name, None)
                self._announce(f"{name} has left")

    def log_changes(self, with_failures: bool) -> None:
        for name, worker in self.workers.items():
            if worker.task.done():
                worker.task.result()  # The task ends only through a bug. Raise its exception.
            spec = worker.spec
            line = f"{name} is up" if spec.address else f"{name}: {spec.detail}"
            if (spec.address or spec.detail) and line != self._last_logged.get(name):
                self._last_logged[name] = line
                if not spec.failed:
                    self._announce(line)
                elif with_failures:
                    _log.warning("%s", line)
