"""The policies. Each is a few pure functions of the ledger."""

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import NamedTuple

from phasesplit.core.step_cost import Pace, StepRules
from router.scheduling.cluster_state import Ledger, Objective, WorkerLoad
from router.scheduling.placement import Demand, Placement
from router.scheduling.policies import adaptive, roles, splitwise, static

# Splitwise's slowdowns over an idle server: at p90 for the first token, and at p99 for the others.
_TTFT_SLOWDOWN, _TOKEN_GAP_SLOWDOWN = 3, 5
_USUAL_PROMPT_TOKENS = 1024


class PolicyName(StrEnum):
    STATIC = "static"
    SPLITWISE = "splitwise"
    ADAPTIVE = "adaptive"


class Policy(NamedTuple):
    place: Callable[[Ledger, Demand], Placement | None]
    borrows: bool = False
    step_rules: Callable[[Objective], StepRules] = lambda objective: StepRules()
    worker_to_move: Callable[[Ledger, roles.Trends], WorkerLoad | None] = lambda *_: None


POLICIES = {
    PolicyName.STATIC: Policy(static.place),
    PolicyName.SPLITWISE: Policy(
        splitwise.place, True, splitwise.step_rules, roles.one_that_stays_borrowed
    ),
    PolicyName.ADAPTIVE: Policy(
        adaptive.place, True, adaptive.step_rules, roles.one_that_demand_calls_for
    ),
}


def completed(asked: Objective, paces: Collection[Pace]) -> Objective:
    """Fill in what the operator left out, so that the slowest worker can meet it."""
    prompt_s = max(pace.step_s + pace.prompt_s(0, _USUAL_PROMPT_TOKENS) for pace in paces)
    step_s = max(pace.decode_s(1, _USUAL_PROMPT_TOKENS) for pace in paces)
    return Objective(
        asked.ttft_s or prompt_s * _TTFT_SLOWDOWN, asked.token_gap_s or step_s * _TOKEN_GAP_SLOWDOWN
    )
