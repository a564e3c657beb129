"""The routing policies. Each is a few pure functions of the cluster state.

To add one, write its `place` in a module here, and list it in `PolicyName` and `POLICIES`.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from phasesplit.core.step_cost import StepCostModel, StepLimits
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.placement import Demand, Placement
from router.scheduling.policies import adaptive, roles, splitwise, static
from router.scheduling.worker_state import WorkerState

# The default SLO is Splitwise's: these multiples of an idle server's TTFT (p90) and ITL (p99).
_TTFT_SLOWDOWN, _ITL_SLOWDOWN = 3, 5
_TYPICAL_PROMPT_TOKENS = 1024


class PolicyName(StrEnum):
    STATIC = "static"
    SPLITWISE = "splitwise"
    ADAPTIVE = "adaptive"


WorkerToMove = Callable[[ClusterState, roles.DemandAverages], WorkerState | None]
BetterWorker = Callable[[ClusterState, Demand, WorkerState], WorkerState | None]


class Policy(NamedTuple):
    place: Callable[[ClusterState, Demand], Placement | None]
    """Choose a request's workers, or return None to leave it in the queue."""
    allows_borrowing: bool = False
    """Whether `place` may give a worker the other pool's phase."""
    step_limits: Callable[[Slo, StepCostModel], StepLimits] = lambda slo, model: StepLimits()
    worker_to_move: WorkerToMove = lambda cluster, averages: None
    """Choose a worker that should change pool, if any."""
    should_shed_streams: Callable[[WorkerState], bool] = lambda worker: False
    better_decode_worker: BetterWorker = lambda cluster, demand, current: None
    """Choose where to migrate a stream of a worker that should shed some, if anywhere."""


POLICIES = {
    PolicyName.STATIC: Policy(static.place),
    PolicyName.SPLITWISE: Policy(
        splitwise.place, True, splitwise.step_limits, roles.rebalance_by_borrowing
    ),
    PolicyName.ADAPTIVE: Policy(
        adaptive.place,
        True,
        adaptive.step_limits,
        roles.rebalance_by_demand,
        adaptive.should_shed_streams,
        adaptive.better_decode_worker,
    ),
}


def slo_with_defaults(cluster: ClusterState) -> Slo:
    """Fill in the targets that were not configured, so that the slowest worker can meet them."""
    models = [worker.best_cost_model for worker in cluster.workers.values()]
    prefill_s = max(each.step_s + each.prefill_s(0, _TYPICAL_PROMPT_TOKENS) for each in models)
    step_s = max(each.decode_s(1, _TYPICAL_PROMPT_TOKENS) for each in models)
    ttft_s, itl_s = cluster.configured_slo
    return Slo(ttft_s or prefill_s * _TTFT_SLOWDOWN, itl_s or step_s * _ITL_SLOWDOWN)
