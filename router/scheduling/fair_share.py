"""Each tenant's share of the workers' sequence slots, KV and prefill time.

This is dominant resource fairness (Ghodsi et al., NSDI 2011): the largest of those fractions is
what counts. While there is room, a tenant may take all of it. Prefill time only orders the queue,
since preemption would not give any back.
"""

import math
from collections import defaultdict

from router.scheduling.cluster_state import ClusterState
from router.scheduling.request import Request

_RECENT_WINDOW_S = 60.0
_PREFILL_WINDOW_S = 10.0


class RunningShares:
    def __init__(self, cluster: ClusterState, now_s: float) -> None:
        self.requests: dict[bytes, dict[Request, None]] = {}
        """The running requests by tenant, oldest first."""
        self.tokens: defaultdict[bytes, int] = defaultdict(int)
        """Their lengths added up, by tenant."""
        self.recent: dict[bytes, float] = {}
        """A moving average of each tenant's share. It matters for requests too large to share."""
        self._prefill_s: defaultdict[bytes, float] = defaultdict(float)
        """The prefill work that has been placed for each tenant. It fades over the window."""
        self._cluster = cluster
        self._ticked_s = now_s
        self.update_capacity()

    def update_capacity(self) -> None:
        workers = self._cluster.workers.values()
        self._total_slots = max(1, sum(worker.max_sequences for worker in workers))
        self._total_tokens = max(1, sum(worker.pool_tokens for worker in workers))

    def tick(self, now_s: float) -> None:
        passed_s, self._ticked_s = now_s - self._ticked_s, now_s
        for tenant in self._prefill_s:
            self._prefill_s[tenant] *= math.exp(-passed_s / _PREFILL_WINDOW_S)
        kept = math.exp(-passed_s / _RECENT_WINDOW_S)
        self.recent = {
            tenant: self.recent.get(tenant, 0) * kept + self.share(tenant) * (1 - kept)
            for tenant in self.recent.keys() | self.requests.keys()
        }

    def add(self, request: Request) -> None:
        self.requests.setdefault(request.tenant, {})[request] = None
        self.tokens[request.tenant] += request.length

    def charge_prefill(self, tenant: bytes, work_s: float) -> None:
        self._prefill_s[tenant] += work_s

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

    def queue_order(self, next_request: Request) -> tuple[float, float]:
        """The sort key of a waiting request's tenant, which begins with its dominant share."""
        tenant = next_request.tenant
        # Otherwise a tenant whose requests each fill the cluster would be first after every one.
        idle_share = min(self.recent.get(tenant, 0), self.share_of(1, next_request.length))
        window_s = _PREFILL_WINDOW_S * max(1, len(self._cluster.workers))
        prefill_share = self._prefill_s.get(tenant, 0) / window_s
        return max(self.share(tenant) or idle_share, prefill_share), prefill_share
