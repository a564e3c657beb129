"""Refuses at once a request that would only run into its deadline."""

from collections import Counter
from collections.abc import Iterable

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.errors import EARLY_REFUSAL, Timeout
from phasesplit.core.step_cost import StepCostModel
from router.scheduling.cluster_state import ClusterState, WorkerState
from router.scheduling.request import Request

_DEADLINE_SLACK = 1.5
"""A forecast must be this many times too long. Refusing wrongly is worse than trying."""


def check_deadline(
    cluster: ClusterState,
    request: Request,
    others: Iterable[Request],
    left_s: float,
    min_output_tokens: int,
) -> None:
    """Count only what is certain: the prompts ahead of it, and the tokens that nothing can stop."""
    workers = cluster.serving if cluster.allows_borrowing else cluster.prefill_pool
    if not workers:
        return
    ahead_tokens = _tokens_ahead(request, others)
    cached = cluster.cached_tokens(request.short_hashes)
    cost_models = {worker: _optimistic_cost_model(worker) for worker in cluster.serving}

    def first_token_s(worker: WorkerState) -> float:
        cost_model = cost_models[worker]
        wait_s = min(worker.load.prefill_s, ahead_tokens[worker] * cost_model.prefill_token_s)
        return wait_s + cost_model.prefill_s(cached.get(worker, 0), len(request.prompt_ids))

    queued_s = ahead_tokens[None] / sum(
        1 / cost_models[worker].prefill_token_s for worker in workers
    )
    step_s = min(cost_model.step_s for cost_model in cost_models.values())
    needed_s = queued_s + min(map(first_token_s, workers)) + min_output_tokens * step_s
    if needed_s > left_s * _DEADLINE_SLACK:
        raise Timeout(
            f"{EARLY_REFUSAL}, as it would take about {needed_s:.3g} s "
            f"and its timeout leaves {max(0, left_s):.3g} s."
        )


def _optimistic_cost_model(worker: WorkerState) -> StepCostModel:
    """Its step times at best, with every core that it may borrow."""
    # A refused request runs no step, so the pace of a slow spell might never be corrected.
    cost_model = StepCostModel._make(map(min, worker.cost_model, worker.warm_up_cost_model))
    return cost_model.scaled(1 / (1 + worker.borrowable_cores_ratio))


def _tokens_ahead(request: Request, others: Iterable[Request]) -> Counter[WorkerState | None]:
    """By prefill worker, and under None those in the queue."""
    tokens: Counter[WorkerState | None] = Counter()
    counted = {_first_new_block(request)}
    for other in others:
        is_ahead = other.tenant == request.tenant and other.priority <= request.priority
        if not is_ahead or other.unservable_since_s is not None:
            continue
        # Prompts that begin alike may be computed once.
        if other.stage in ("queue_s", "prefill_s") and _first_new_block(other) not in counted:
            counted.add(_first_new_block(other))
            is_placed = other.stage == "prefill_s"
            tokens[other.attempt.prefill if other.attempt and is_placed else None] += (
                other.new_tokens
            )
    return tokens


def _first_new_block(request: Request) -> int | Request:
    index = max(0, len(request.prompt_ids) - request.new_tokens) // BLOCK_TOKENS
    return request.short_hashes[index] if index < len(request.short_hashes) else request
