"""Refuses at once a request that would only run into its deadline."""

from collections import Counter
from collections.abc import Iterable

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.errors import EARLY_REFUSAL, Timeout
from phasesplit.core.step_cost import Pace
from router.scheduling.cluster_state import Ledger, WorkerLoad
from router.scheduling.request import Request

_DOUBT = 1.5
"""A forecast must be this many times too long. Refusing wrongly is worse than trying."""


def check_deadline(
    ledger: Ledger, request: Request, others: Iterable[Request], left_s: float, least_tokens: int
) -> None:
    """Count only what is certain: the prompts ahead of it, and the tokens that nothing can stop."""
    workers = ledger.serving if ledger.borrows else ledger.prefill_pool
    if not workers:
        return
    ahead_tokens = _tokens_ahead(request, others)
    cached = ledger.cached_tokens(request.tags)
    paces = {worker: _best_pace(worker) for worker in ledger.serving}

    def first_token_s(worker: WorkerLoad) -> float:
        pace = paces[worker]
        wait_s = min(worker.load.prompt_s, ahead_tokens[worker] * pace.prompt_token_s)
        return wait_s + pace.prompt_s(cached.get(worker, 0), len(request.prompt_ids))

    queued_s = ahead_tokens[None] / sum(1 / paces[worker].prompt_token_s for worker in workers)
    step_s = min(pace.step_s for pace in paces.values())
    needed_s = queued_s + min(map(first_token_s, workers)) + least_tokens * step_s
    if needed_s > left_s * _DOUBT:
        raise Timeout(
            f"{EARLY_REFUSAL}, as it would take about {needed_s:.3g} s "
            f"and its timeout leaves {max(0, left_s):.3g} s."
        )


def _best_pace(worker: WorkerLoad) -> Pace:
    """Its step times at best, with every core that it may borrow."""
    # A refused request runs no step, so the pace of a slow spell might never be corrected.
    pace = Pace._make(map(min, worker.pace, worker.warm_up_pace))
    return pace.scaled(1 / (1 + worker.borrowable_cores_ratio))


def _tokens_ahead(request: Request, others: Iterable[Request]) -> Counter[WorkerLoad | None]:
    """By prefill worker, and under None those in the queue."""
    tokens: Counter[WorkerLoad | None] = Counter()
    counted = {_first_new_block(request)}
    for other in others:
        is_ahead = other.tenant == request.tenant and other.rank <= request.rank
        if not is_ahead or other.stranded_since_s is not None:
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
    return request.tags[index] if index < len(request.tags) else request
