"""Chooses the running requests to preempt, so that a waiting tenant gets its share."""

from collections import Counter
from collections.abc import Iterable

from router.scheduling.cluster_state import ClusterState
from router.scheduling.fair_share import RunningShares
from router.scheduling.request import Request
from router.scheduling.worker_state import WorkerState

_MIN_SHARE_RATIO = 1.2
"""A victim's tenant must keep this multiple of the other's share, so near-equals never preempt."""
_OVERSIZED_RATIO = 2.0
"""For an oversized request, a victim's tenant must hold this times the other's recent share."""


def choose_victims(
    cluster: ClusterState,
    shares: RunningShares,
    first: Request,
    waiting: Iterable[Request],
    is_retry: bool,
) -> list[Request]:
    """Return victims that make room for a tenant's waiting requests, of which `first` is the first.

    Victims are the youngest requests of the tenants with the largest shares. Nothing is preempted
    unless that makes enough room. `is_retry` means that the last victims were for this tenant too.
    """
    tenant = first.tenant
    if shares.requests.keys() <= {tenant}:
        return []
    if victims := _Plan(cluster, shares, first).within_share(waiting):
        return victims
    # A request that is larger than a fair share would otherwise wait for ever. Its tenant is
    # charged at once, so that it cannot do this again and again.
    if tenant not in shares.requests:
        recent = shares.recent.get(tenant, 0)
        victims = _Plan(cluster, shares, first).oversized(
            0 if is_retry else recent * _OVERSIZED_RATIO
        )
        if victims and not is_retry:
            shares.recent[tenant] = recent + shares.share_of(1, first.length)
    return victims


class _Plan:
    """The cluster as it would be after the preemptions that have been chosen so far."""

    def __init__(self, cluster: ClusterState, shares: RunningShares, first: Request) -> None:
        self._shares, self._first = shares, first
        decoders = cluster.serving if cluster.allows_borrowing else cluster.decode_pool
        needs_decode = cluster.allows_borrowing or not first.demand.wants_one_token
        self._frees_decode = needs_decode and not first.demand.fitting(decoders, generates=True)
        """Otherwise a decode worker has room, and it is the prefill workers that are full."""
        workers = decoders if self._frees_decode else cluster.prefill_pool
        self._room = {worker: worker.free_room() for worker in workers}
        self._slots = Counter({tenant: len(each) for tenant, each in shares.requests.items()})
        self._tokens = shares.tokens.copy()
        self._victims: list[Request] = []
        self._chosen_workers: set[WorkerState] = set()

    def within_share(self, waiting: Iterable[Request]) -> list[Request]:
        """A tenant's oldest request is never a victim here, so every tenant makes progress."""
        tenant, useful = self._first.tenant, 0
        candidates = self._candidates(with_backfill=False)
        for request in waiting:
            self._slots[tenant] += 1
            self._tokens[tenant] += request.length
            own_share = self._shares.share_of(self._slots[tenant], self._tokens[tenant])
            if not self._make_room(request, candidates, own_share * _MIN_SHARE_RATIO):
                break
            useful = len(self._victims)
        return self._useful(self._victims[:useful])

    def oversized(self, min_share: float) -> list[Request]:
        """Victims for the first request alone, from tenants that now hold at least `min_share`."""
        candidates = self._candidates(with_backfill=True)
        rich = {t: each for t, each in candidates.items() if self._shares.share(t) >= min_share}
        return (
            self._useful(self._victims) if self._make_room(self._first, rich, min_share=0) else []
        )

    def _useful(self, victims: list[Request]) -> list[Request]:
        return [victim for victim in victims if self._host(victim) in self._chosen_workers]

    def _candidates(self, with_backfill: bool) -> dict[bytes, list[Request]]:
        """By tenant, oldest first. A tenant's oldest is one only if it overtook a request."""
        return {
            tenant: [
                request
                for index, request in enumerate(requests)
                if index or (with_backfill and request.attempt and request.attempt.is_backfill)
                if self._host(request) in self._room
            ]
            for tenant, requests in self._shares.requests.items()
            if tenant != self._first.tenant
        }

    def _host(self, request: Request) -> WorkerState | None:
        attempt = request.attempt
        assert attempt
        return attempt.decode if self._frees_decode else None if attempt.has_kv else attempt.prefill

    def _make_room(
        self, request: Request, candidates: dict[bytes, list[Request]], min_share: float
    ) -> bool:
        def share_after(tenant: bytes) -> float:
            tokens = self._tokens[tenant] - candidates[tenant][-1].length
            return self._shares.share_of(self._slots[tenant] - 1, tokens)

        while not (worker := self._with_room(request)):
            tenant = max(filter(candidates.get, candidates), key=share_after, default=None)
            if tenant is None or share_after(tenant) < min_share:
                return False
            self._victims.append(victim := candidates[tenant].pop())
            self._slots[tenant] -= 1
            self._tokens[tenant] -= victim.length
            host = self._host(victim)
            assert host
            self._change_room(host, victim, 1)
        self._chosen_workers.add(worker)
        self._change_room(worker, request, -1)
        return True

    def _with_room(self, request: Request) -> WorkerState | None:
        tokens = request.demand.required_tokens if self._frees_decode else request.length
        for worker, (free_slots, free_blocks) in self._room.items():
            blocks = worker.rules.blocks_needed(request.length)
            if tokens <= worker.capacity_tokens and free_slots > 0 and free_blocks >= blocks:
                return worker
        return None

    def _change_room(self, worker: WorkerState, request: Request, sign: int) -> None:
        # As in `has_room`, each decode also counts for the room to grow.
        rules, (free_slots, free_blocks) = worker.rules, self._room[worker]
        blocks = rules.blocks_needed(request.length)
        if self._frees_decode:
            blocks = rules.blocks_to_decode(request.length) + rules.num_groups
        self._room[worker] = free_slots + sign, free_blocks + sign * blocks
