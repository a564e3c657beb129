"""The policies. Each is a few pure functions of the ledger."""

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import NamedTuple

from phasesplit.core.step_cost import StepCostModel, StepLimits
from router.scheduling.cluster_state import ClusterState, Slo, WorkerState
from router.scheduling.placement import Demand, Placement
from router.scheduling.policies import adaptive, roles, splitwise, static

# Splitwise's slowdowns over an idle server: at p90 for the first token, and at p99 for the others.
_TTFT_SLOWDOWN, _ITL_SLOWDOWN = 3, 5
_TYPICAL_PROMPT_TOKENS = 1024


class PolicyName(StrEnum):
    STATIC = "static"
    SPLITWISE = "splitwise"
    ADAPTIVE = "adaptive"


class Policy(NamedTuple):
    place: Callable[[ClusterState, Demand], Placement | None]
    allows_borrowing: bool = False
    step_limits: Callable[[Slo], StepLimits] = lambda slo: StepLimits()
    worker_to_move: Callable[[ClusterState, roles.DemandAverages], WorkerState | None] = lambda *_: (
        None
    )


POLICIES = {
    PolicyName.STATIC: Policy(static.place),
    PolicyName.SPLITWISE: Policy(
        splitwise.place, True, splitwise.step_limits, roles.rebalance_by_borrowing
    ),
    PolicyName.ADAPTIVE: Policy(
        adaptive.place, True, adaptive.step_limits, roles.rebalance_by_demand
    ),
}


def slo_with_defaults(configured: Slo, cost_models: Collection[StepCostModel]) -> Slo:
    """Fill in what the operator left out, so that the slowest worker can meet it."""
    prefill_s = max(
        cost_model.step_s + cost_model.prefill_s(0, _TYPICAL_PROMPT_TOKENS)
        for cost_model in cost_models
    )
    step_s = max(cost_model.decode_s(1, _TYPICAL_PROMPT_TOKENS) for cost_model in cost_models)
    return Slo(
        configured.ttft_s or prefill_s * _TTFT_SLOWDOWN, configured.itl_s or step_s * _ITL_SLOWDOWN
    )
