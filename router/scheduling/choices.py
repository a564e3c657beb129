"""Lets the `n` choices of a prompt share one prefill, one KV transfer and one copy of the KV.

The first choice runs like any request. The others wait until its KV has reached its decode worker,
and then go to the same workers, where they hit the prefix cache.
"""

from router.scheduling.cluster_state import ClusterState
from router.scheduling.placement import Demand, Placement, Reason
from router.scheduling.request import Request, RequestState

_WITHOUT_KV = (RequestState.QUEUED, RequestState.PREFILLING, RequestState.TRANSFERRING)
_CHEAP_COPY_TOKENS = 256
"""The choices of a prompt this short spread out rather than miss the ITL target together."""


def follows_first_choice(request: Request) -> bool:
    return bool(request.first_choice and request.short_hashes and not request.tokens)


def waits_for_first_choice(request: Request) -> bool:
    first = request.first_choice
    return bool(first and first.state in _WITHOUT_KV and follows_first_choice(request))


def first_choice_placement(
    cluster: ClusterState, request: Request, demand: Demand
) -> Placement | None:
    """The first choice's placement, if its workers still serve and have room."""
    first = request.first_choice
    if not (first and first.attempt and follows_first_choice(request)):
        return None
    prefill, decode, reason, _ = placement = first.attempt.placement
    is_serving = cluster.is_serving(prefill) and cluster.is_serving(decode)
    fits = demand.fits(prefill, generates=False) and demand.fits(decode, not demand.wants_one_token)
    can_transfer = prefill is decode or demand.can_transfer(prefill, decode)
    step_s = (decode.cost_model.step_s + decode.all_decodes_s) * decode.cost_model.tail_factor
    if step_s > decode.limits.itl_s and demand.num_prefill_tokens <= _CHEAP_COPY_TOKENS:
        return None
    is_usable = is_serving and fits and can_transfer and reason is not Reason.MIGRATED
    return placement if is_usable else None
