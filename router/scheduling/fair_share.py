"""Each tenant's share of the workers' sequence slots and KV.

This is dominant resource fairness (Ghodsi et al., NSDI 2011). A tenant's share is the larger of its
fractions of the cluster's slots and of its KV. While there is room, a tenant may take all of it.
"""

import math
from collections import Counter

from router.scheduling.cluster_state import ClusterState
from router.scheduling.request import Request

_RECENT_WINDOW_S = 60.0


class RunningShares:
    def __init__(self, cluster: ClusterState, now_s: float) -> None:
        self.requests: dict[bytes, dict[Request, None]] = {}
        """The running requests by tenant, oldest first."""
        self.tokens: Counter[bytes] = Counter()
        """Their lengths added up, by tenant."""
        self.recent: dict[bytes, float] = {}
        """A moving average of each tenant's share. It matters for requests too large to share."""
        self._cluster = cluster
        self._ticked_s = now_s
        self.update_capacity()

    def update_capacity(self) -> None:
        workers = self._cluster.workers.values()
        self._total_slots = max(1, sum(worker.max_sequences for worker in workers))
        self._total_tokens = max(1, sum(worker.capacity_tokens for worker in workers))

    def tick(self, now_s: float) -> None:
        kept, self._ticked_s = math.exp((self._ticked_s - now_s) / _RECENT_WINDOW_S), now_s
        self.recent = {
            tenant: self.recent.get(tenant, 0) * kept + self.share(tenant) * (1 - kept)
            for tenant in self.recent.keys() | self.requests.keys()
        }

    def add(self, request: Request) -> None:
        self.requests.setdefault(request.tenant, {})[request] = None
        self.tokens[request.tenant] += request.length

    def add_token(self, request: Request) -> None:
        self.tokens[request.tenant] += 1

    def remove(self, request: Request) -> None:
        del self.requests[request.tenant][request]
        self.tokens[request.tenant] -= request.length
        if not self.requests[request.tenant]:
            del self.requests[request.tenant], self.tokens[request.tenant]

    def share(self, tenant: bytes) -> float:
        return self.share_of(len(self.requests.get(tenant, ())), self.tokens[tenant])

    def share_of(self, slots: int, tokens: int) -> float:
        return max(slots / self._total_slots, tokens / self._total_tokens)

    def queue_order(self, next_request: Request) -> float:
        """The sort key of a waiting request's tenant, which is its share if it has any."""
        # Otherwise a tenant whose requests each fill the cluster would be first after every one.
        recent = self.recent.get(next_request.tenant, 0)
        return self.share(next_request.tenant) or min(recent, self.share_of(1, next_request.length))
