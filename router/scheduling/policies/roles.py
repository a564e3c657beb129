"""Decides when a worker should change pool. A role is only a label, so nothing is reloaded."""

import math
from collections.abc import Iterable

from router.scheduling.cluster_state import ClusterState
from router.scheduling.worker_state import Role, WorkerState

WINDOW_S = 10.0
"""The time over which borrowing is averaged."""
_DEMAND_WINDOW_S = 4.0
"""The time over which each phase's demand is averaged."""

_STAYS_BORROWED_SHARE = 0.8
"""A worker that is borrowed for this share of the time changes pool."""
_MIN_UTILIZATION = 0.5
"""A pool gains a worker only above this utilization."""
# A move must leave the giving pool under this share of the other's utilization, or it would
# soon be undone.
_HYSTERESIS = 0.8


class DemandAverages:
    """Moving averages of how many workers each phase needs, and how often each is borrowed."""

    def __init__(self, now_s: float) -> None:
        self.borrowed_share: dict[WorkerState, float] = {}
        self.needed_workers = {Role.PREFILL: 0.0, Role.DECODE: 0.0}
        self.steady_s = 0.0
        """The time since a worker last joined, left or changed pool."""
        self._updated_s = now_s

    def update(self, cluster: ClusterState, now_s: float) -> None:
        if (passed_s := now_s - self._updated_s) <= 0:
            return
        workers = cluster.serving

        def smoothed(mean: float, latest: float, window_s: float = WINDOW_S) -> float:
            return latest + (mean - latest) * math.exp(-passed_s / window_s)

        if self.borrowed_share.keys() != set(workers):
            self.steady_s = -passed_s
        self.borrowed_share = {
            worker: smoothed(self.borrowed_share.get(worker, 0), bool(worker.borrowed_for))
            for worker in workers
        }
        latest = {
            Role.PREFILL: cluster.new_prefill_s / passed_s,
            Role.DECODE: sum(map(_decode_utilization, workers)),
        }
        for role, needed in latest.items():
            self.needed_workers[role] = smoothed(
                self.needed_workers[role], needed, _DEMAND_WINDOW_S
            )
        self._updated_s = now_s
        self.steady_s += passed_s


def rebalance_by_borrowing(cluster: ClusterState, averages: DemandAverages) -> WorkerState | None:
    """Splitwise's rule: a worker that is nearly always borrowed joins the pool that borrows it."""

    def share(worker: WorkerState) -> float:
        return averages.borrowed_share.get(worker, 0)

    prefill, decode = (_pool(cluster.serving, role) for role in (Role.PREFILL, Role.DECODE))
    for pool, other_pool in ((prefill, decode), (decode, prefill)):
        # If both pools borrow, both are short, and a move would soon be undone.
        is_one_way = max(map(share, other_pool), default=0) < 1 - _STAYS_BORROWED_SHARE
        if len(pool) > 1 and is_one_way and max(map(share, pool)) > _STAYS_BORROWED_SHARE:
            return max(pool, key=share)
    return None


def rebalance_by_demand(cluster: ClusterState, averages: DemandAverages) -> WorkerState | None:
    """Move a worker from the less utilized pool to the more utilized one."""
    needed, workers = averages.needed_workers, cluster.serving
    # Mixed workers serve both pools, and never move.
    shared = len(_pool(workers, Role.MIXED)) / 2
    for giver, taker in ((Role.DECODE, Role.PREFILL), (Role.PREFILL, Role.DECODE)):
        pool, takers = _pool(workers, giver), len(_pool(workers, taker)) + shared
        if len(pool) < 2:
            continue
        taker_load = needed[taker] / max(takers, 1 / 2)
        giver_load = needed[giver] / (len(pool) - 1 + shared)
        if taker_load > _MIN_UTILIZATION and giver_load < taker_load * _HYSTERESIS:
            choose = min if taker is Role.PREFILL else max
            return choose(pool, key=_fitness_to_decode)
    return None


def _pool(workers: Iterable[WorkerState], role: Role) -> list[WorkerState]:
    return [worker for worker in workers if worker.role is role]


def _fitness_to_decode(worker: WorkerState) -> float:
    """High if the worker is relatively slow at prefill, or already has many decodes."""
    return (
        worker.cost_model.prefill_token_s
        / worker.cost_model.step_s
        * (1 + _decode_utilization(worker))
    )


def _decode_utilization(worker: WorkerState) -> float:
    """The share of its KV pool, or of its step time budget, that its decodes use."""
    step_s = worker.cost_model.step_s
    allowed_s = max(worker.limits.itl_s / worker.cost_model.tail_factor - step_s, step_s)
    time_share = (worker.decode_s - step_s) / allowed_s
    decodes, tokens = max(1, worker.load.num_decodes), worker.load.decode_context_tokens
    blocks = decodes * worker.rules.blocks_to_decode(tokens // decodes)
    return max(time_share, blocks / worker.total_blocks)
