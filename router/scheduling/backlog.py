"""Late binding: decides whether a worker is ready for a prompt, or the prompt stays in the queue.

A worker is sent a prompt only when it has less than one step of prefill to do before it. The rest
waits in the router, where any worker can take it, and holds no KV.

A worker computes its shortest prompt first, so a long prompt does not hold up a short one. It
cannot starve either, because the router limits how far each tenant may overtake it.
"""

from router.scheduling.cluster_state import ClusterState, PendingPrefill, WorkerState
from router.scheduling.placement import Demand

MAX_OVERTAKE_RATIO = 32
"""A tenant's short prompts may get this many tokens for each token that its long prompt gets."""
_HEAD_START_TOKENS = 256
"""A long prompt counts as having had this many tokens, so a few may overtake it at once."""


def is_ready_for(cluster: ClusterState, worker: WorkerState, demand: Demand) -> bool:
    limit_tokens = worker.max_backlog_tokens
    return (
        worker.load.prefill_tokens < limit_tokens
        or tokens_ahead(cluster, worker, demand) < limit_tokens
    )


def tokens_ahead(cluster: ClusterState, worker: WorkerState, demand: Demand) -> int:
    """The worker's backlog, without the longer prompts that this one may overtake."""
    ahead_tokens = worker.load.prefill_tokens
    if ahead_tokens:
        own_tokens = demand.tokens_to_compute_on(worker)
        for other in worker.prefills.values():
            if other.left_tokens > own_tokens and _may_overtake(cluster, demand.tenant, other):
                ahead_tokens -= other.left_tokens
    return ahead_tokens


def add_prefill(worker: WorkerState, attempt_id: int, tenant: bytes, tokens: int) -> None:
    for other in worker.prefills.values():
        if other.left_tokens > tokens:
            other.overtaking_tokens[tenant] += tokens
    worker.prefills[attempt_id] = PendingPrefill(tenant, tokens, tokens)


def _may_overtake(cluster: ClusterState, tenant: bytes, other: PendingPrefill) -> bool:
    # Another tenant shares the worker equally with the long prompt. So does the prompt's own
    # tenant while others wait, since they may be waiting for that prompt to end.
    is_alone = tenant == other.tenant and cluster.queued.tenants <= 1
    ratio = MAX_OVERTAKE_RATIO if is_alone else 1
    computed_tokens = other.tokens - other.left_tokens
    return other.overtaking_tokens[tenant] <= ratio * (computed_tokens + _HEAD_START_TOKENS)
