"""Refuses at once a request that would only run into its deadline."""

from collections import defaultdict
from collections.abc import Iterable

from phasesplit.core.errors import EARLY_REFUSAL, Timeout
from router.ledger import Ledger, WorkerLoad
from router.request import Request

_DOUBT = 1.5
"""A forecast must be this many times too long. Refusing wrongly is worse than trying."""


def check_deadline(
    ledger: Ledger, request: Request, others: Iterable[Request], left_s: float, least_tokens: int
) -> None:
    """Count only what is certain: the prompts ahead of it, and the tokens that nothing can stop."""
    workers = ledger.serving if ledger.borrows else ledger.prefill_pool
    if not workers:
        return
    ahead_tokens: defaultdict[WorkerLoad | None, int] = defaultdict(int)
    for other in others:
        is_ahead = other.rank <= request.rank and other.tenant == request.tenant
        if is_ahead and other.stage in ("queue_s", "prefill_s"):
            placed = other.attempt and other.stage == "prefill_s" and other.attempt.prefill
            ahead_tokens[placed or None] += other.new_tokens
    cached = ledger.cached_tokens(request.tags)

    def first_token_s(worker: WorkerLoad) -> float:
        pace = worker.pace
        wait_s = min(worker.load.prompt_s, ahead_tokens[worker] * pace.prompt_token_s)
        return wait_s + pace.prompt_s(cached.get(worker, 0), len(request.prompt_ids))

    queued_s = ahead_tokens[None] / sum(1 / worker.pace.prompt_token_s for worker in workers)
    step_s = min(worker.pace.step_s for worker in ledger.serving)
    needed_s = queued_s + min(map(first_token_s, workers)) + least_tokens * step_s
    if needed_s > left_s * _DOUBT:
        raise Timeout(
            f"{EARLY_REFUSAL}, as it would take about {needed_s:.3g} s "
            f"and its timeout leaves {max(0, left_s):.3g} s."
        )
