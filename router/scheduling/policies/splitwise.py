"""Splitwise's scheduler (Patel et al., ISCA 2024): shortest queues, and a mixed pool on demand."""

from collections.abc import Callable

from phasesplit.core.step_cost import StepCostModel, StepLimits
from router.scheduling.backlog import is_ready_for
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.placement import Demand, Placement, Reason, reason_for
from router.scheduling.worker_state import Role, WorkerState

PROMPT_BATCH_TOKENS = 2048
LONG_QUEUE_TOKENS = 4 * PROMPT_BATCH_TOKENS


def step_limits(slo: Slo, cost_model: StepCostModel) -> StepLimits:
    return StepLimits(prefill_tokens=PROMPT_BATCH_TOKENS)


def place(cluster: ClusterState, demand: Demand) -> Placement | None:
    """Each phase tries its own pool, then the mixed pool, and then borrows from the other."""
    pools: dict[Role, list[WorkerState]] = {role: [] for role in Role}
    for worker in sorted(cluster.serving, key=_pending_tokens):
        pools[Role.MIXED if worker.borrowed_for else worker.role].append(worker)

    def first(roles: tuple[Role, ...], suits: Callable[[WorkerState], bool]) -> WorkerState | None:
        return next((worker for role in roles for worker in pools[role] if suits(worker)), None)

    # The router's queue stands for the paper's queues on the prefill workers, in equal parts.
    queued_tokens = cluster.queued.tokens - demand.uncached_tokens
    queued_tokens //= max(1, len(cluster.prefill_pool))

    def has_short_queue(worker: WorkerState) -> bool:
        waiting = worker.load.prefill_tokens + (0 if worker.role is Role.DECODE else queued_tokens)
        is_short = not waiting or waiting + demand.num_prefill_tokens <= LONG_QUEUE_TOKENS
        return is_short and demand.fits(worker, generates=False)

    def is_ready(worker: WorkerState) -> bool:
        return is_ready_for(cluster, worker, demand) and demand.fits(worker, generates=False)

    # Only the overflow of the prefill pool goes to other workers.
    is_overflow = not first((Role.PREFILL,), has_short_queue)
    roles = (Role.PREFILL, Role.MIXED, Role.DECODE) if is_overflow else (Role.PREFILL,)
    if prefill := first(roles, is_ready):
        if demand.wants_one_token:
            return Placement(prefill, prefill, Reason.ONE_TOKEN)
        # A request that is prefilled outside the prefill pool also decodes there.
        if prefill.role is not Role.PREFILL and demand.fits(prefill, generates=True):
            return _placed(cluster, prefill, prefill)
        order = (Role.DECODE, Role.MIXED, Role.PREFILL)
        if decode := first(order, lambda worker: demand.fits(worker, generates=True)):
            if decode is not prefill and not demand.can_transfer(prefill, decode):
                return (
                    Placement(decode, decode, Reason.NO_KV_TRANSFER) if is_ready(decode) else None
                )
            return _placed(cluster, prefill, decode)
    elif not is_overflow:
        return None
    # No pair has room, so one worker runs both phases.
    ready = filter(is_ready, demand.fitting(cluster.serving, generates=True))
    alone = min(ready, key=_pending_tokens, default=None)
    return _placed(cluster, alone, alone) if alone else None


def _pending_tokens(worker: WorkerState) -> int:
    return worker.load.prefill_tokens + worker.load.num_decodes


def _placed(cluster: ClusterState, prefill: WorkerState, decode: WorkerState) -> Placement:
    return Placement(prefill, decode, reason_for(cluster, prefill, decode))
