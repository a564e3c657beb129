"""Shares the workers' sequence slots and KV between tenants, by preemption if need be.

This is dominant resource fairness (Ghodsi et al., NSDI 2011). A tenant's share is the larger of its
fractions of the cluster's slots and of its KV. While there is room, a tenant may take all of it.
"""

from collections import Counter
from collections.abc import Iterable

from phasesplit.core.blocks import blocks_for
from router.scheduling.cluster_state import ClusterState, WorkerState
from router.scheduling.request import Request

_MIN_SHARE_RATIO = 1.2
"""A victim's tenant must keep this multiple of the other's share, so near-equals never preempt."""


class RunningShares:
    """What each tenant's running requests hold."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._requests: dict[bytes, dict[Request, None]] = {}
        """By tenant, oldest first."""
        self._tokens: Counter[bytes] = Counter()
        self.update_capacity()

    def update_capacity(self) -> None:
        workers = self._cluster.workers.values()
        self._total_slots = max(1, sum(worker.max_sequences for worker in workers))
        self._total_tokens = max(1, sum(worker.capacity_tokens for worker in workers))

    def add(self, request: Request) -> None:
        self._requests.setdefault(request.tenant, {})[request] = None
        self._tokens[request.tenant] += request.length

    def add_token(self, request: Request) -> None:
        self._tokens[request.tenant] += 1

    def remove(self, request: Request) -> None:
        del self._requests[request.tenant][request]
        self._tokens[request.tenant] -= request.length
        if not self._requests[request.tenant]:
            del self._requests[request.tenant], self._tokens[request.tenant]

    def share(self, tenant: bytes) -> float:
        return self._share(len(self._requests.get(tenant, ())), self._tokens[tenant])

    def choose_victims(self, tenant: bytes, waiting: Iterable[Request]) -> list[Request]:
        """The requests to preempt so that a tenant's waiting ones get room, up to its share.

        Victims are the youngest requests of the tenants with the largest shares. A tenant's oldest
        request is never one, so every tenant makes progress.
        """
        others = {key: list(each) for key, each in self._requests.items() if key != tenant}
        if not others:
            return []
        # From here on, these describe the cluster as it would be after the preemptions so far.
        tokens, slots = self._tokens.copy(), len(self._requests.get(tenant, ()))
        free: dict[WorkerState, tuple[int, int]] = {}
        victims: list[Request] = []
        useful_victims = 0
        for request in waiting:
            slots, blocks = slots + 1, blocks_for(request.length) + 1
            tokens[tenant] += request.length
            # A tenant with nothing running gets one request in, however large that is.
            min_share = self._share(slots, tokens[tenant]) * _MIN_SHARE_RATIO if slots > 1 else 0
            while not (worker := _with_room(free, request, blocks)):
                if not (victim := self._pop_victim(others, tokens, min_share)):
                    return victims[:useful_victims]
                assert victim.attempt
                if not (host := victim.attempt.decode).draining:
                    free_slots, free_blocks = free.get(host) or host.free_room()
                    free[host] = free_slots + 1, free_blocks + blocks_for(victim.length) + 1
                    victims.append(victim)
            free[worker] = free[worker][0] - 1, free[worker][1] - blocks
            useful_victims = len(victims)
        return victims

    def _pop_victim(
        self, running: dict[bytes, list[Request]], tokens: Counter[bytes], min_share: float
    ) -> Request | None:
        def share_after(tenant: bytes) -> float:
            requests = running[tenant]
            return self._share(len(requests) - 1, tokens[tenant] - requests[-1].length)

        tenant = max(
            (key for key in running if len(running[key]) > 1), key=share_after, default=None
        )
        if tenant is None or share_after(tenant) < min_share:
            return None
        victim = running[tenant].pop()
        tokens[tenant] -= victim.length
        return victim

    def _share(self, slots: int, tokens: int) -> float:
        return max(slots / self._total_slots, tokens / self._total_tokens)


def _with_room(
    free: dict[WorkerState, tuple[int, int]], request: Request, blocks: int
) -> WorkerState | None:
    for worker, (free_slots, free_blocks) in free.items():
        is_large_enough = request.demand.required_tokens <= worker.capacity_tokens
        if is_large_enough and free_slots > 0 and free_blocks >= blocks:
            return worker
    return None
