"""Checks that the router keeps no request waiting that the real workers could take."""

from phasesplit.core.kv.block_hashes import hash_blocks
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from router.scheduling.request import RequestState
from router.scheduling.worker_state import Role


def check_admission(dispatcher, workers):
    """Check the next request, unless it has a reason to wait. Return whether it was checked."""
    states, request = dispatcher.cluster.serving, next(iter(dispatcher.queue))
    schedulers = {state: workers[state.name].scheduler for state in states}
    has_backlog = any(
        sequence.is_prefilling and not sequence.awaiting_kv
        for scheduler in schedulers.values()
        for sequence in scheduler.sequences.values()
    )
    first = request.first_choice
    follows = first and first.state not in (RequestState.DECODING, RequestState.INACTIVE)
    has_failed = request.crashes or (first and first.crashes) or request.failed_transfers
    is_disturbed = any(
        s.failed_fetch_until_s or s.preempting for s in dispatcher.cluster.workers.values()
    )
    has_failed = has_failed or (
        dispatcher.suspects.latest and dispatcher.suspects.latest.is_running
    )
    if has_backlog or follows or has_failed or is_disturbed:
        return False

    def could_admit(without_role, generates):
        pool = [state for state in states if state.role is not without_role]
        return any(_could_admit(schedulers[state], request, generates) for state in pool)

    generates = len(request.tokens) + 1 < request.sampling.max_tokens
    if dispatcher.cluster.allows_borrowing:
        has_room = could_admit(None, generates=True)
    else:
        has_room = could_admit(Role.DECODE, False) and could_admit(Role.PREFILL, generates)
    is_servable = request.demand.required_tokens <= dispatcher.cluster.capacity_tokens
    assert not (has_room and is_servable), "a worker could have admitted a waiting request"
    return True


def _could_admit(scheduler, request, generates):
    pool, sequences = scheduler.pool, scheduler.sequences.values()
    reusable_ids = request.prompt_ids[: request.length - 1]
    blocks = blocks_for(request.length)
    # A block of a reply that has just filled up is not counted: the router sees to it on its tick.
    held = {b for each in sequences for b in each.blocks[: each.num_prefill_tokens // BLOCK_TOKENS]}
    for block_hash in hash_blocks(request.cache_scope, reusable_ids) if request.cache_scope else ():
        if block_hash not in pool._block_by_hash:
            break
        blocks -= pool._block_by_hash[block_hash] in held
    if generates:  # The router keeps a block free for each decode to grow into.
        blocks += sum(not each.job.prefill_only for each in sequences)
        if request.demand.required_tokens > pool.total_blocks * BLOCK_TOKENS:
            return False
    return blocks <= pool.free_blocks and len(sequences) < scheduler.max_sequences
