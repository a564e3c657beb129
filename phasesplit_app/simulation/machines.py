"""Machines for the planner's simulator whose steps cost exactly what a `StepCostModel` says."""

import operator
import random

from phasesplit.core.step_cost import StepCostModel
from phasesplit_app.simulation.cluster import Machine
from router.scheduling.cluster_state import Role

# Llama-2-70B on 8 H100s, rounded from the timings in Splitwise's simulator.
COST_MODEL = StepCostModel(0.0295, 8.5e-5, 2e-9, 2.6e-4, 1e-7)
LLAMA_70B = Machine(
    lambda work: sum(map(operator.mul, COST_MODEL, work)),
    COST_MODEL,
    1_400_000,
    2048,
    327_680 / 25e9,
)
_WARM_UP_ERROR = 0.2


def pools(prefill, decode, mixed=0, machine=LLAMA_70B):
    """Each starts with a wrong pace, and must learn the true one."""
    rng, sizes = random.Random(0), zip(Role, (prefill, decode, mixed), strict=True)

    def misjudging():
        coefficients_s = (
            coefficient_s * rng.lognormvariate(0, _WARM_UP_ERROR)
            for coefficient_s in COST_MODEL[:5]
        )
        return machine._replace(cost_model=StepCostModel(*coefficients_s))

    return {f"{role}-{index}": misjudging() for role, size in sizes for index in range(size)}
