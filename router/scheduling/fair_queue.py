"""The requests that wait for a worker, in a fair order. A tenant is an API key.

The tenant with the smallest share of the cluster goes first. Within a tenant, resubmitted requests
go first, and then short prompts overtake long ones, up to a bound.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from phasesplit.core.errors import Overloaded
from phasesplit.core.host.machine import format_bytes
from router.limits import MAX_QUEUED_BYTES
from router.scheduling.backlog import MAX_OVERTAKE_RATIO
from router.scheduling.cluster_state import ClusterState, QueueLoad
from router.scheduling.request import Request
from router.scheduling.worker_state import WorkerState

MAX_QUEUED = 1024


class FairQueue:
    def __init__(
        self,
        cluster: ClusterState,
        max_queued: int,
        tenant_order: Callable[[Request], tuple[float, ...]],
    ) -> None:
        """It keeps `cluster.queued` up to date. `tenant_order` takes a tenant's first request."""
        self._cluster = cluster
        self._max_queued = max_queued
        self._tenant_order = tenant_order
        self._by_tenant: dict[bytes, list[Request]] = {}
        self._bytes: Counter[bytes] = Counter()
        self._tokens = 0
        """The KV blocks that the waiting prompts would take."""
        self._virtual_times: defaultdict[bytes, float] = defaultdict(float)
        """By tenant: the prompt tokens that it has submitted, divided by the number of workers."""

    def __len__(self) -> int:
        return self._cluster.queued.requests

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(map(self.of_tenant, self.tenants()))

    def tenants(self) -> list[bytes]:
        """Those with requests waiting, in order."""
        return sorted(self._by_tenant, key=lambda t: self._tenant_order(self._by_tenant[t][0]))

    def of_tenant(self, tenant: bytes) -> Sequence[Request]:
        return self._by_tenant.get(tenant, ())

    def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        """Raise Overloaded if the queue is full, in requests or in bytes.

        A tenant with less than an equal share of the queue is never refused. Resumed streams may
        fill it to twice its size.
        """
        tenants, excess = (
            len({tenant, *self._by_tenant}),
            max(0, len(self) - self._num_admissible()),
        )
        for total, own, limit, shown in (
            (excess, len(self.of_tenant(tenant)), self._max_queued, "{} requests".format),
            (self._bytes.total(), self._bytes[tenant], MAX_QUEUED_BYTES, format_bytes),
        ):
            if total >= limit * (2 if is_resumed else 1) and own >= limit / tenants:
                raise Overloaded(f"The queue is full at {shown(limit)}. Try again later.")

    def assign_virtual_finish_time(self, request: Request) -> None:
        virtual_time = self._virtual_times[request.tenant]
        request.virtual_finish_time = virtual_time + MAX_OVERTAKE_RATIO * request.uncached_tokens

    def add(self, request: Request) -> None:
        self.assign_virtual_finish_time(request)
        workers = max(1, len(self._cluster.workers))
        self._virtual_times[request.tenant] += request.uncached_tokens / workers
        index = bisect.bisect_right(self.of_tenant(request.tenant), order(request), key=order)
        self._insert(request, index)

    def add_first(self, request: Request) -> None:
        request.is_resubmitted = True
        self._insert(request, 0)

    def remove(self, request: Request) -> None:
        self._by_tenant[request.tenant].remove(request)
        self._bytes[request.tenant] -= request.size_bytes
        if not self._by_tenant[request.tenant]:
            del self._by_tenant[request.tenant], self._bytes[request.tenant]
        self._count(request, -1)

    def _insert(self, request: Request, index: int) -> None:
        self._by_tenant.setdefault(request.tenant, []).insert(index, request)
        self._bytes[request.tenant] += request.size_bytes
        self._count(request, 1)

    def _count(self, request: Request, sign: int) -> None:
        requests, tokens, _ = self._cluster.queued
        tokens += sign * request.uncached_tokens
        self._cluster.queued = QueueLoad(requests + sign, tokens, len(self._by_tenant))
        self._tokens += sign * request.length

    def _num_admissible(self) -> int:
        """About how many waiting requests the workers have room for.

        These only wait for their turn to be prefilled, so they do not count against the limit.
        """
        if not self._tokens or len(self) < self._max_queued:
            return 0
        cluster, mean_tokens = self._cluster, math.ceil(self._tokens / len(self))

        def room_in(pool: list[WorkerState]) -> int:
            rooms = ((*each.free_room(), each.rules.blocks_needed(mean_tokens)) for each in pool)
            return sum(max(0, min(slots, blocks // needed)) for slots, blocks, needed in rooms)

        if cluster.allows_borrowing:
            return room_in(cluster.serving)
        return min(room_in(cluster.prefill_pool), room_in(cluster.decode_pool))


def order(request: Request) -> tuple[bool, int, float]:
    """A request's sort key within its tenant. Lower goes first."""
    return not request.is_resubmitted, request.priority, request.virtual_finish_time
