"""Refuses a request on arrival if it clearly cannot finish before its deadline."""

from collections import Counter
from collections.abc import Iterable

from phasesplit.core.errors import Timeout
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.step_cost import StepCostModel
from router.scheduling.cluster_state import ClusterState
from router.scheduling.fair_queue import order
from router.scheduling.request import Request, RequestState
from router.scheduling.worker_state import WorkerState

_DEADLINE_SLACK = 1.5
"""A request is refused only if an optimistic estimate exceeds this multiple of its timeout."""


def check_deadline(
    cluster: ClusterState,
    request: Request,
    others: Iterable[Request],
    left_s: float,
    has_stop_strings: bool,
) -> None:
    """Count only the work that is certain: the prefills ahead of it, its own, and its minimum
    output."""
    workers = cluster.serving if cluster.allows_borrowing else cluster.prefill_pool
    if not workers:
        return
    ahead_tokens = _tokens_ahead(request, others)
    cost_models = {worker: _optimistic_cost_model(worker) for worker in cluster.serving}

    def first_token_s(worker: WorkerState) -> float:
        cost_model = cost_models[worker]
        wait_s = min(worker.load.prefill_s, ahead_tokens[worker] * cost_model.prefill_token_s)
        start = worker.reusable_blocks_of(request.short_hashes) * BLOCK_TOKENS
        return wait_s + cost_model.prefill_s(start, len(request.prompt_ids))

    queued_s = ahead_tokens[None] / sum(1 / cost_models[each].prefill_token_s for each in workers)
    step_s = min(cost_model.step_s for cost_model in cost_models.values())
    sampling = request.sampling
    may_stop_early = (
        request.is_open_ended or has_stop_strings or sampling.stop_token_ids or sampling.grammar
    )
    min_output_tokens = sampling.min_tokens if may_stop_early else sampling.max_tokens
    needed_s = queued_s + min(map(first_token_s, workers)) + min_output_tokens * step_s
    if needed_s > left_s * _DEADLINE_SLACK:
        raise Timeout(
            f"The request was refused, as it would take about {needed_s:.3g} s "
            f"and its timeout leaves {max(0, left_s):.3g} s."
        )


def _optimistic_cost_model(worker: WorkerState) -> StepCostModel:
    """Its step times at best, with every core that it may borrow."""
    # That includes the warm-up's times: if all requests were refused, no step would be measured.
    return worker.best_cost_model.scaled(1 / (1 + worker.borrowable_cores_ratio))


def _tokens_ahead(request: Request, others: Iterable[Request]) -> Counter[WorkerState | None]:
    """The prompt tokens ahead of the request, by prefill worker. Queued ones are under None."""
    tokens: Counter[WorkerState | None] = Counter()
    counted = {_first_new_block(request)}
    for other in others:
        goes_first = order(other) <= order(request)
        if other.tenant != request.tenant or not goes_first or other.unservable_since_s is not None:
            continue
        is_pending = other.state in (RequestState.QUEUED, RequestState.PREFILLING)
        # Prompts with the same first uncached block count once, since they may share a prefill.
        if is_pending and _first_new_block(other) not in counted:
            counted.add(_first_new_block(other))
            worker = other.attempt.prefill if other.attempt and other.is_running else None
            tokens[worker] += other.uncached_tokens
    return tokens


def _first_new_block(request: Request) -> int | Request:
    index = max(0, len(request.prompt_ids) - request.uncached_tokens) // BLOCK_TOKENS
    return request.short_hashes[index] if index < len(request.short_hashes) else request
