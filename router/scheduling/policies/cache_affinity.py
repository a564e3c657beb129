"""The default policy's use of the workers' prefix caches."""

from collections.abc import Callable, Sequence

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from router.scheduling.cluster_state import ClusterState
from router.scheduling.placement import Demand
from router.scheduling.policies.forecast import Forecast
from router.scheduling.worker_state import WorkerState

_TIE_RATIO = 1.2
"""Predicted times within this ratio of the best count as equal."""
_SMALL_REPLY_SHARE = 1 / 8
"""A reply under this share of its prompt is cheap to prefill again on the next turn."""
_SYSTEM_PROMPT_BRANCHES = 8
"""A prefix that this many prompts have branched from counts as a system prompt."""


def fastest(
    workers: Sequence[WorkerState], time_s: Callable[[WorkerState], float], demand: Demand
) -> WorkerState | None:
    """The worker with the least time. Near-ties go to the one with the least cache turnover."""
    times_s = dict(zip(workers, map(time_s, workers), strict=True))
    if not (times_s and demand.short_hashes):
        return min(times_s, key=times_s.__getitem__, default=None)
    limit_s = min(times_s.values()) * _TIE_RATIO
    close = (worker for worker in workers if times_s[worker] <= limit_s)
    return min(close, key=lambda worker: worker.cache_turnover)


def history_holder(cluster: ClusterState, demand: Demand, forecast: Forecast) -> WorkerState | None:
    """The decode worker that has the conversation's earlier turns cached, and can take it."""
    if not (tokens := max(forecast.cached.values(), default=0)):
        return None
    # A prefix that many prompts branch from counts as a system prompt, so it does not pin them to
    # one decode worker.
    blocks = tokens // BLOCK_TOKENS
    branch_count = cluster.prefix_branch_counts.get(demand.short_hashes[blocks - 1], 0)
    if branch_count and any(forecast.cached.get(each) == tokens for each in cluster.prefill_pool):
        return None
    if branch_count >= _SYSTEM_PROMPT_BRANCHES and blocks < len(demand.short_hashes):
        return None  # Let the prefill pool cache it too.
    holders = [
        each
        for each in cluster.decode_pool
        if forecast.cached.get(each) == tokens and forecast.itl_ratio(each) <= 1
    ]
    return fastest(demand.fitting(holders, generates=True), forecast.ttft_s, demand)


def is_short_follow_up(cluster: ClusterState, holder: WorkerState, forecast: Forecast) -> bool:
    """Whether the holder should prefill the new turn too.

    It must have more of the prompt than any prefill worker, and be in time. The new part must fit
    in one of its steps, or take half as long as on a prefill worker.
    """
    others = [each for each in cluster.prefill_pool if each is not holder]
    if not others or any(forecast.cached.get(w, 0) >= forecast.cached[holder] for w in others):
        return False
    step_room_s = holder.cost_model.prefill_budget_s(cluster.slo.itl_s, holder.decode_s)
    is_short = forecast.work_s(holder) <= max(step_room_s, min(map(forecast.work_s, others)) / 2)
    in_time_s = max(cluster.slo.ttft_s, min(map(forecast.ttft_s, others)))
    return is_short and forecast.ttft_s(holder) <= in_time_s


def redundant_copy(
    prefill: WorkerState, decode: WorkerState, demand: Demand, forecast: Forecast
) -> WorkerState | None:
    """The worker that may evict the prompt early. Keeping both copies would halve the cache."""
    if prefill is decode:
        return None
    if forecast.reply_tokens > demand.num_prefill_tokens * _SMALL_REPLY_SHARE:
        return prefill  # Only the decode worker will have the reply.
    return min(prefill, decode, key=lambda w: (forecast.cached.get(w, 0), -w.cache_turnover))
