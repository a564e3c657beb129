"""Fixed pools: prefill where the fewest prompt tokens wait, decode where the least KV is in use."""

from router.scheduling.backlog import is_ready_for
from router.scheduling.cluster_state import ClusterState
from router.scheduling.placement import Demand, Placement, Reason
from router.scheduling.worker_state import Role, WorkerState


def place(cluster: ClusterState, demand: Demand) -> Placement | None:
    ready = (worker for worker in cluster.prefill_pool if is_ready_for(cluster, worker, demand))
    prefillers = demand.fitting(ready, generates=False)
    prefillers.sort(key=lambda worker: (worker.load.prefill_tokens, _kv_in_use(worker)))
    if prefillers and demand.wants_one_token:
        return Placement(prefillers[0], prefillers[0], Reason.ONE_TOKEN)
    decoders = sorted(demand.fitting(cluster.decode_pool, generates=True), key=_kv_in_use)
    if not prefillers or not decoders:
        return None
    pairs = ((p, d) for p in prefillers for d in decoders if demand.can_transfer(p, d))
    if not (demand.may_split and (pair := next(pairs, None))):
        alone = next((each for each in decoders if is_ready_for(cluster, each, demand)), None)
        return Placement(alone, alone, Reason.NO_KV_TRANSFER) if alone else None
    prefill, decode = pair
    # A transfer between two mixed workers would not separate the phases.
    if prefill is decode or (decode.role is Role.MIXED and prefill in decoders):
        return Placement(prefill, prefill, Reason.MIXED)
    return Placement(prefill, decode, Reason.SPLIT)


def _kv_in_use(worker: WorkerState) -> float:
    return worker.load.blocks / worker.total_blocks
