"""Simulated machines for tests and benchmarks, whose steps follow a known `StepCostModel`."""

import random

from phasesplit.core.step_cost import StepCostModel
from phasesplit_app.simulation.cluster import Machine
from router.scheduling.worker_state import Role

COST_MODEL = StepCostModel(0.0295, 8.5e-5, 2e-9, 2.6e-4, 1e-7)
"""Llama-2-70B on 8 H100s, rounded from the timings in Splitwise's simulator."""
_WARM_UP_ERROR = 0.2

LLAMA_70B = Machine(
    COST_MODEL.predicted_s, COST_MODEL, 1_400_000, 2048, link_token_s=327_680 / 25e9
)


def pools(
    prefill: int, decode: int, mixed: int = 0, machine: Machine = LLAMA_70B
) -> dict[str, Machine]:
    """Return machines by worker name, for a `SimulatedCluster` with pools of these sizes.

    As after a real warm-up, each worker's cost model starts about 20% off, and has to be learned.
    """
    rng, sizes = random.Random(0), zip(Role, (prefill, decode, mixed), strict=True)

    def with_error() -> Machine:
        coefficients_s = (each * rng.lognormvariate(0, _WARM_UP_ERROR) for each in COST_MODEL[:5])
        return machine._replace(cost_model=StepCostModel(*coefficients_s))

    return {f"{role}-{index}": with_error() for role, size in sizes for index in range(size)}
