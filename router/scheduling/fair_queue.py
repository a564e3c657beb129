"""The requests that wait for room on a worker, in a fair order.

The tenant whose running requests hold the smallest share of the cluster goes first. On a tie, and
within a tenant, the order is that of `core.fairness`. A resubmitted request goes first in its own
tenant's queue, and overtakes no other tenant.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from phasesplit.core.errors import Overloaded
from phasesplit.core.fairness import TenantShares, priority
from phasesplit.core.machine import format_bytes
from router.limits import MAX_QUEUED_BYTES
from router.scheduling.request import Request

MAX_QUEUED = 1024


class FairQueue:
    def __init__(self, max_queued: int, tenant_order: Callable[[Request], float]) -> None:
        self.shares = TenantShares()
        self._max_queued = max_queued
        self._tenant_order = tenant_order
        self._by_tenant: dict[bytes, list[Request]] = {}
        self._bytes: Counter[bytes] = Counter()
        self._virtual_times: defaultdict[bytes, float] = defaultdict(float)

    def __len__(self) -> int:
        return sum(map(len, self._by_tenant.values()))

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(map(self.of_tenant, self.tenants()))

    def tenants(self) -> list[bytes]:
        """Those with requests waiting, in order."""
        served_tokens, queues = self.shares.served_tokens, self._by_tenant
        return sorted(queues, key=lambda t: (self._tenant_order(queues[t][0]), served_tokens[t]))

    def of_tenant(self, tenant: bytes) -> Sequence[Request]:
        return self._by_tenant.get(tenant, ())

    def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        """Raise Overloaded if the queue is full, in requests or in bytes.

        A tenant with less than an equal share of the queue is never refused. Resumed streams may
        fill it to twice its size.
        """
        tenants = len({tenant, *self._by_tenant})
        for total, own, limit, shown in (
            (len(self), len(self.of_tenant(tenant)), self._max_queued, "{} requests".format),
            (self._bytes.total(), self._bytes[tenant], MAX_QUEUED_BYTES, format_bytes),
        ):
            if total >= limit * (2 if is_resumed else 1) and own >= limit / tenants:
                raise Overloaded(f"The queue is full at {shown(limit)}. Try again later.")

    def assign_priority(self, request: Request) -> None:
        request.virtual_time = self._virtual_times[request.tenant]
        request.priority = priority(request.virtual_time, request.uncached_tokens)

    def add(self, request: Request, workers: int) -> None:
        self.assign_priority(request)
        # Divided by the workers, since each worker sees only its share of the tenant's prompts.
        self._virtual_times[request.tenant] += request.uncached_tokens / max(1, workers)
        index = bisect.bisect_right(self.of_tenant(request.tenant), _order(request), key=_order)
        self._insert(request, index)

    def add_first(self, request: Request) -> None:
        request.is_resubmitted = True
        self._insert(request, 0)

    def remove(self, request: Request) -> None:
        self._by_tenant[request.tenant].remove(request)
        self._bytes[request.tenant] -= request.size_bytes
        if not self._by_tenant[request.tenant]:
            del self._by_tenant[request.tenant], self._bytes[request.tenant]
            self.shares.set_waiting(self._by_tenant)

    def _insert(self, request: Request, index: int) -> None:
        self._by_tenant.setdefault(request.tenant, []).insert(index, request)
        self._bytes[request.tenant] += request.size_bytes
        self.shares.set_waiting(self._by_tenant)


def _order(request: Request) -> tuple[bool, float]:
    return not request.is_resubmitted, request.priority
