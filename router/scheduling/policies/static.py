"""Fixed pools: prefill where the fewest prompt tokens wait, decode where the least KV is in use."""

from router.scheduling.cluster_state import ClusterState, Role, WorkerState
from router.scheduling.placement import Demand, Placement, Reason


def place(cluster: ClusterState, demand: Demand) -> Placement | None:
    prefillers = demand.fitting(cluster.prefill_pool, generates=False)
    prefillers.sort(key=lambda worker: (worker.load.prefill_tokens, _kv_in_use(worker)))
    if prefillers and demand.wants_one_token:
        return Placement(prefillers[0], prefillers[0], Reason.ONE_TOKEN)
    decoders = sorted(demand.fitting(cluster.decode_pool, generates=True), key=_kv_in_use)
    if not prefillers or not decoders:
        return None
    pairs = ((p, d) for p in prefillers for d in decoders if demand.can_transfer(p, d))
    if not (demand.may_split and (pair := next(pairs, None))):
        return Placement(decoders[0], decoders[0], Reason.NO_KV_TRANSFER)
    prefill, decode = pair
    # A transfer between two mixed workers would not separate the phases.
    if prefill is decode or (decode.role is Role.MIXED and prefill in decoders):
        return Placement(prefill, prefill, Reason.MIXED)
    return Placement(prefill, decode, Reason.SPLIT)


def _kv_in_use(worker: WorkerState) -> float:
    return worker.load.blocks / worker.total_blocks
