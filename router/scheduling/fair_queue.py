"""The requests that wait for room: resubmitted ones first, then in the order of `core.fairness`."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from phasesplit.core.errors import Overloaded
from phasesplit.core.fairness import TenantShares, priority
from router.scheduling.request import Request

MAX_QUEUED = 1024


class FairQueue:
    def __init__(self, max_queued: int) -> None:
        self.shares = TenantShares()
        self._max_queued = max_queued
        self._resubmitted: list[Request] = []
        self._by_tenant: dict[bytes, list[Request]] = {}
        self._virtual_times: defaultdict[bytes, float] = defaultdict(float)

    def __len__(self) -> int:
        return len(self._resubmitted) + sum(map(len, self._by_tenant.values()))

    def __iter__(self) -> Iterator[Request]:
        tenants = sorted(self._by_tenant, key=self.shares.served_tokens.__getitem__)
        return itertools.chain(self._resubmitted, *(self._by_tenant[tenant] for tenant in tenants))

    def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        """Raise Overloaded if the queue is full.

        A full queue still takes resumed streams, and tenants with less than an equal share of it,
        up to twice its size.
        """
        share = self._max_queued / len({tenant, *self._by_tenant})
        is_crowded_out = share < self._max_queued and len(self._by_tenant.get(tenant, ())) < share
        if len(self) >= self._max_queued * (2 if is_resumed or is_crowded_out else 1):
            raise Overloaded(f"The queue is full at {self._max_queued} requests. Try again later.")

    def assign_priority(self, request: Request) -> None:
        request.virtual_time = self._virtual_times[request.tenant]
        request.priority = priority(request.virtual_time, request.new_tokens)

    def add(self, request: Request, workers: int) -> None:
        self.assign_priority(request)
        # Divided by the workers, since each worker sees only its share of the tenant's prompts.
        self._virtual_times[request.tenant] += request.new_tokens / max(1, workers)
        queue = self._by_tenant.setdefault(request.tenant, [])
        bisect.insort_right(queue, request, key=attrgetter("priority"))
        self.shares.set_waiting(self._by_tenant)

    def add_first(self, request: Request) -> None:
        request.is_resubmitted = True
        self._resubmitted.insert(0, request)

    def remove(self, request: Request) -> None:
        queue = self._resubmitted if request.is_resubmitted else self._by_tenant[request.tenant]
        queue.remove(request)
        if not queue and not request.is_resubmitted:
            del self._by_tenant[request.tenant]
            self.shares.set_waiting(self._by_tenant)
