"""The pools that the router wants: what `scale`, `restart` and the autoscaler have asked for.

The router starts and stops no process. `serve` reads the plan several times a second, carries it
out, and keeps a copy. A restarted router begins from that copy, and a lost reply loses nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from phasesplit.core.errors import InvalidRequest, Unavailable
from phasesplit.v1.inference_pb2 import StatusResponse
from router.scheduling.autoscaling.autoscaler import WINDOW_S, Autoscaler
from router.scheduling.autoscaling.decision import Limits, Sizes
from router.scheduling.cluster_state import ClusterState
from router.scheduling.worker_state import Role
from router.workers.spec import missing_phase


@dataclass(frozen=True)
class AutoscaleSettings:
    max_sizes: Sizes = field(default_factory=dict)
    """Only the pools that are autoscaled."""
    window_s: float = WINDOW_S


class Restart(NamedTuple):
    """A rolling restart, as it was asked for or as far as it has come."""

    number: int = 0
    pending: tuple[str, ...] = ()
    """The workers that have yet to be replaced."""
    error: str = ""


@dataclass(frozen=True)
class PoolPlan:
    sizes: Sizes
    min_sizes: Sizes
    """The sizes that the user last gave. Autoscaling goes no lower."""
    resizes: int = 0
    """Counts the resizes, since one to the same sizes still replaces drained and failed workers."""
    restart: Restart = field(default_factory=Restart)


class PoolControl:
    def __init__(
        self,
        cluster: ClusterState,
        autoscale: AutoscaleSettings,
        ranks: Sizes,
        max_ranks: int,
        now_s: float,
    ) -> None:
        """`ranks` has each pool's tensor-parallel degree, and `max_ranks` is the room for all."""
        self.autoscaler = (
            Autoscaler(cluster, now_s, autoscale.window_s) if autoscale.max_sizes else None
        )
        self._limits = Limits({}, autoscale.max_sizes, ranks, max_ranks)
        self._plan: PoolPlan | None = None

    def sync(self, applied: PoolPlan | None) -> PoolPlan | None:
        """Take the plan that `serve` is carrying out, and return the one that it should.

        There is none until the server has started.
        """
        if applied is not None:
            self._plan = self._plan or applied
            if applied.restart.number == self._plan.restart.number:
                self._plan = replace(self._plan, restart=applied.restart)
        return self._plan

    def scale(self, changes: Mapping[Role, int]) -> Sizes:
        """Set the size and the minimum of some pools. Return the sizes of all."""
        plan, limits = self._started_plan("Scale"), self._limits
        sizes, min_sizes = {**plan.sizes, **changes}, {**plan.min_sizes, **changes}
        if phase := missing_phase(sizes):
            raise InvalidRequest(f"These sizes would leave no worker to {phase}.")
        if missing_phase(min_sizes):  # A pool that started empty now has the only such workers.
            min_sizes = {role: max(min_sizes[role], min(1, sizes[role])) for role in sizes}
        if (ranks := limits.ranks_of(sizes)) > limits.max_ranks:
            unit = "ranks" if max(limits.ranks.values()) > 1 else "workers"
            raise InvalidRequest(
                f"These sizes need {ranks} {unit}, but there is room for {limits.max_ranks}."
            )
        self._plan = replace(plan, sizes=sizes, min_sizes=min_sizes, resizes=plan.resizes + 1)
        return sizes

    def restart(self, names: Sequence[str]) -> None:
        """Have these workers replaced, after any that are already waiting for that."""
        plan = self._started_plan("Restart")
        pending = tuple(dict.fromkeys((*plan.restart.pending, *names)))
        self._plan = replace(plan, restart=Restart(plan.restart.number + 1, pending))

    def tick(self, now_s: float) -> None:
        if self.autoscaler and (plan := self._plan):
            limits = replace(self._limits, min_sizes=plan.min_sizes)
            if sizes := self.autoscaler.tick(now_s, plan.sizes, limits):
                self._plan = replace(plan, sizes=sizes, resizes=plan.resizes + 1)

    def add_to_status(self, status: StatusResponse) -> None:
        if plan := self._plan:
            for role, size in plan.sizes.items():
                low = plan.min_sizes[role]
                high = max(low, self._limits.max_sizes.get(role, 0))
                status.pools.add(name=role, size=size, min_size=low, max_size=high)
            status.restart_pending.extend(plan.restart.pending)
            status.restart_error = plan.restart.error

    def _started_plan(self, verb: str) -> PoolPlan:
        if self._plan is None:
            raise Unavailable(f"The server is still starting. {verb} it once it is ready.")
        return self._plan
