"""Records a placement in the cluster state at once, before the workers have reported it."""

from phasesplit.core.events import WorkerLoad
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from router.scheduling.backlog import add_to_backlog
from router.scheduling.cluster_state import ClusterState
from router.scheduling.placement import Demand, Placement, Reason
from router.scheduling.worker_state import WorkerState


def reserve(
    cluster: ClusterState, attempt_id: int, demand: Demand, placement: Placement
) -> dict[WorkerState, int]:
    """Reserve room on both workers, and return the tokens that each should have in its cache.

    Reserving both together means that two requests can never each hold what the other waits for.
    """
    prefill, decode, tokens = placement.prefill, placement.decode, demand.num_prefill_tokens
    cached = {w: w.cached_blocks_of(demand.short_hashes) * BLOCK_TOKENS for w in (prefill, decode)}
    is_migration = placement.reason is Reason.MIGRATED  # Its source has all the KV.
    start = tokens - (1 if is_migration else demand.tokens_to_compute_on(prefill))
    load = WorkerLoad(
        demand.new_blocks_on(prefill),
        sequences=1,
        num_prefills=1,
        prefill_tokens=tokens - start,
        prefill_s=prefill.cost_model.prefill_s(start, tokens),
    )
    prefill.reserve(attempt_id, load)
    add_to_backlog(prefill, attempt_id, demand, tokens - start)
    held = load if decode is prefill else WorkerLoad(demand.new_blocks_on(decode), sequences=1)
    decode.reserve(attempt_id, held._replace(num_decodes=1, decode_context_tokens=tokens))
    cluster.new_prefill_s += load.prefill_s
    for worker in {prefill, decode} - {placement.redundant_copy_on}:
        new_blocks = blocks_for(tokens - cached[worker]) * worker.rules.num_groups
        worker.cache_turnover += new_blocks / worker.total_blocks
        cluster.new_cached_blocks += new_blocks
    for worker in placement.borrowed:
        worker.borrowed_for.add(attempt_id)
    if (hit_tokens := max(cached.values())) and not is_migration:
        cluster.record_prefix_branch(demand.short_hashes[hit_tokens // BLOCK_TOKENS - 1])
    # Count the prompt as cached already, so that an equal prompt follows it and shares its prefill.
    prefill.expect_cached(demand.short_hashes, tokens)
    return cached
