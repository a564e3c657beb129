"""The requests that wait for room, in an order that is fair between tenants by tokens.

Each tenant has a clock that advances by the tokens that it asks for, and a request's turn is its
tenant's clock on arrival. Workers order their prompts by the same turns.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter

from phasesplit.core.errors import Overloaded
from phasesplit.core.pace import PROMPT_PATIENCE
from router.request import Request

MAX_QUEUED = 1024


class FairQueue:
    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._waiting: list[Request] = []
        self._counts: Counter[bytes] = Counter()
        self._clocks: defaultdict[bytes, float] = defaultdict(float)
        self._unanswered: defaultdict[bytes, dict[Request, float]] = defaultdict(dict)
        """The turns of each tenant's requests that have no token yet, earliest first."""

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._waiting)

    def __getitem__(self, index: int) -> Request:
        return self._waiting[index]

    def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        """A full queue still takes resumed streams, and tenants with less than an equal share."""
        others = sum(count > 0 for other, count in self._counts.items() if other != tenant)
        is_owed = is_resumed or self._counts[tenant] < self._max_queued / (others + 1)
        if len(self) >= self._max_queued * (2 if is_owed else 1):
            raise Overloaded(f"The queue is full at {self._max_queued} requests. Try again later.")

    def rank_for(self, request: Request) -> float:
        """The rank that it would get now."""
        return self._next_turn(request.tenant) + PROMPT_PATIENCE * request.new_tokens

    def add(self, request: Request, workers: int) -> None:
        tenant, request.rank = request.tenant, self.rank_for(request)
        request.turn = self._clocks[tenant] = self._next_turn(tenant)
        self._unanswered[tenant][request] = request.turn
        self.charge(tenant, request.new_tokens, workers)
        bisect.insort_right(self._waiting, request, key=attrgetter("rank"))
        self._counts[tenant] += 1

    def charge(self, tenant: bytes, tokens: int, workers: int) -> None:
        # Clocks count tokens for each worker, so that a turn means the same on any one.
        self._clocks[tenant] += tokens / max(1, workers)

    def end_turn(self, request: Request) -> None:
        self._unanswered[request.tenant].pop(request, None)

    def add_first(self, request: Request) -> None:
        request.turn = request.rank = -math.inf
        self._waiting.insert(0, request)
        self._counts[request.tenant] += 1

    def remove(self, request: Request) -> None:
        self._waiting.remove(request)
        self._counts[request.tenant] -= 1

    def _next_turn(self, tenant: bytes) -> float:
        """A tenant that was away starts level with the one that is being served, not before it."""
        earliest = [next(iter(turns.values())) for turns in self._unanswered.values() if turns]
        served = min(earliest, default=max(self._clocks.values(), default=0.0))
        return max(served, self._clocks[tenant])
