"""Replaces workers one at a time, so that the server goes on serving.

Where there is room for one more worker, the new one is ready before the old one is drained.
Otherwise the old one goes first, and the others serve without it for a while. The first
replacement that fails ends the restart, so a fault costs at most one worker.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from phasesplit_app.cluster.pools import WorkerPools
from phasesplit_app.cluster.resources import ActorResources
from router.scheduling.autoscaling.decision import Sizes
from router.scheduling.worker_state import Role
from router.workers.pools import Restart
from router.workers.spec import can_serve

_CONNECT_TIMEOUT_S = 60.0

_log = logging.getLogger(__name__)


@dataclass
class _Replacement:
    old: str
    pool: Role
    resources: ActorResources | None
    new: str = ""
    """Empty while the old worker is making room for it."""
    connect_by_s: float | None = None


class RollingRestart:
    def __init__(
        self, pools: WorkerPools, has_room: Callable[[Role], bool], may_borrow: bool
    ) -> None:
        """`has_room` is False if one more worker is known not to fit. On a cluster, that shows
        only once it has waited for a node."""
        self.progress = Restart()
        self._pools = pools
        self._workers = pools.workers
        self._has_room = has_room
        self._may_borrow = may_borrow
        self._current: _Replacement | None = None
        self._full_pools: set[Role] = set()

    def begin(self, request: Restart) -> None:
        self.progress = request
        self._full_pools.clear()

    def resize(self, sizes: Sizes) -> None:
        """Resize the pools. A worker and its replacement count as one."""
        if (current := self._current) and sizes[current.pool]:
            others = {**sizes, current.pool: sizes[current.pool] - 1}
            self._pools.resize(others, (current.old, current.new), self.progress.pending)
        else:
            self._current = None
            self._pools.resize(sizes, outdated=self.progress.pending)

    def advance(self, now_s: float) -> None:
        """Call this after each report of the workers' states."""
        if not (current := self._current):
            self._begin_next()
        elif current.new:
            self._follow_new_worker(current, now_s)
        elif current.old not in self._workers:
            current.new = self._pools.add(current.pool, current.resources)

    def _begin_next(self) -> None:
        workers = self._workers
        pending = [n for n in self.progress.pending if n in workers and not workers[n].spec.leaving]
        # Workers that do not serve go first, since the others may be needed until they do.
        pending.sort(key=lambda name: self._pools.state_of(name) == "ready")
        self.progress = self.progress._replace(pending=tuple(pending))
        if not pending:
            return
        old = workers[pending[0]]
        self._current = current = _Replacement(pending[0], old.spec.role, old.resources)
        if self._has_room(current.pool) and current.pool not in self._full_pools:
            current.new = self._pools.add(current.pool, current.resources)
            _log.info("Restarting %s: %s starts first", current.old, current.new)
        else:
            self._make_room(current)

    def _follow_new_worker(self, current: _Replacement, now_s: float) -> None:
        old, new = self._workers.get(current.old), self._workers[current.new]
        state = self._pools.state_of(current.new)
        if state != "connecting":
            current.connect_by_s = None
        elif current.connect_by_s is None:
            current.connect_by_s = now_s + _CONNECT_TIMEOUT_S
        if old and old.spec.leaving:
            return
        if state in ("ready", "draining", "drained"):
            if old:
                old.set_leaving(True)
            else:
                self._current = None
                self._begin_next()
        elif old and new.lacks_node:
            new.set_leaving(True)
            current.new = ""
            self._full_pools.add(current.pool)
            self._make_room(current)
        elif state in ("failed", "refused") or now_s > (current.connect_by_s or now_s):
            new.set_leaving(bool(old))  # If the old one has gone, the new one is retried.
            why = _why(state, new.spec.detail)
            self._stop(f"{current.new}, which was to replace {current.old}, {why}")

    def _make_room(self, current: _Replacement) -> None:
        others = [
            worker.spec.role
            for name, worker in self._workers.items()
            if name != current.old and self._pools.state_of(name) == "ready"
        ]
        if self._pools.state_of(current.old) != "ready" or can_serve(others, self._may_borrow):
            self._workers[current.old].set_leaving(True, makes_room=True)
            _log.info("Restarting %s: it stops first, as there is no room for another", current.old)
        else:
            self._stop(
                "There is no room for another worker, and no other could take over from "
                f"{current.old} meanwhile. Add a node or a worker first."
            )

    def _stop(self, error: str) -> None:
        self._current, self.progress = None, Restart(self.progress.number, error=error)
        _log.warning("The restart has stopped. %s", error)


def _why(state: str, detail: str) -> str:
    if state == "failed":
        return f"failed: {detail}"
    cause = "was refused by the router" if state == "refused" else "cannot be reached"
    return f"{cause}. The server's log says why."
