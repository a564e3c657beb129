"""Late binding: decides whether a worker is ready for a prompt, or the prompt stays in the queue.

A worker is ready for a prompt when it has less than one step of prefill to do before it. The rest
waits in the router, where any worker can take it, and holds no KV.

A worker computes its shortest prompt first, so a long prompt does not hold up a short one. It
cannot starve either, because the router limits how far each tenant may overtake it.
"""

from router.scheduling.cluster_state import ClusterState
from router.scheduling.placement import Demand
from router.scheduling.worker_state import PendingPrefill, WorkerState

MAX_OVERTAKE_RATIO = 32
"""A tenant's short prompts may get this many tokens for each token that its long prompt gets."""
_OVERTAKE_ALLOWANCE_TOKENS = 256
"""A long prompt counts as having had this many tokens, so a few may overtake it at once."""
_MAX_IMAGE_PROMPTS = 2
"""On one worker: one for the image encoder to work on, and the next."""


def is_ready_for(cluster: ClusterState, worker: WorkerState, demand: Demand) -> bool:
    ahead_tokens = _tokens_ahead_if_allowed(cluster, worker, demand)
    return ahead_tokens is not None and ahead_tokens < worker.max_backlog_tokens


def may_wait_on(cluster: ClusterState, worker: WorkerState, demand: Demand) -> bool:
    """Whether a policy may add the prompt to the worker's backlog, even if it is not ready."""
    if cluster.queued.tenants > 1:  # It would pass the other tenants.
        return is_ready_for(cluster, worker, demand)
    return _tokens_ahead_if_allowed(cluster, worker, demand) is not None


def tokens_ahead(cluster: ClusterState, worker: WorkerState, demand: Demand) -> int:
    """The part of the worker's backlog that would be computed before this prompt."""
    ahead_tokens = _tokens_ahead_if_allowed(cluster, worker, demand)
    return worker.load.prefill_tokens if ahead_tokens is None else ahead_tokens


def add_to_backlog(worker: WorkerState, attempt_id: int, demand: Demand, tokens: int) -> None:
    for other in worker.prefills.values():
        if other.remaining_tokens > tokens:
            other.overtaking_tokens[demand.tenant] += tokens
    has_images = demand.has_uncached_images(tokens)
    worker.prefills[attempt_id] = PendingPrefill(demand.tenant, has_images, tokens, tokens)


def _tokens_ahead_if_allowed(
    cluster: ClusterState, worker: WorkerState, demand: Demand
) -> int | None:
    """None if it would overtake a prompt unfairly, or wait for a busy image encoder."""
    ahead_tokens, others = worker.load.prefill_tokens, worker.prefills.values()
    if not others:
        return ahead_tokens
    own_tokens = demand.tokens_to_compute_on(worker)
    # A prompt that waits for the encoder is in no backlog, since text prompts can pass it.
    if (
        demand.has_uncached_images(own_tokens)
        and sum(o.has_images for o in others) >= _MAX_IMAGE_PROMPTS
    ):
        return None
    for other in others:
        if other.remaining_tokens > own_tokens:
            if not _may_overtake(cluster, demand.tenant, other):
                return None
            ahead_tokens -= other.remaining_tokens
    return ahead_tokens


def _may_overtake(cluster: ClusterState, tenant: bytes, other: PendingPrefill) -> bool:
    # Another tenant shares the worker equally with the long prompt. So does the prompt's own
    # tenant while others wait, since they may be waiting for that prompt to end.
    is_alone = tenant == other.tenant and cluster.queued.tenants <= 1
    ratio = MAX_OVERTAKE_RATIO if is_alone else 1
    computed_tokens = other.tokens - other.remaining_tokens
    return other.overtaking_tokens[tenant] <= ratio * (computed_tokens + _OVERTAKE_ALLOWANCE_TOKENS)
