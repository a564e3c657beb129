"""Each named API key's use of its rate limits. There is one such table, beside the scheduler.

Each limit is a leaky bucket that holds a minute's allowance, and drains evenly over a minute. Every
charge brings the key's limits with it, so the table needs neither the keys nor their reloads.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from phasesplit.rpc.key_list import KeySettings

WINDOW_S = 60.0


class Balance(NamedTuple):
    """The answer to a charge, with what is in the key's two buckets afterwards."""

    is_accepted: bool
    used_requests: float
    used_tokens: float


class RateLimits(Protocol):
    """`RateLimiter`, or in a front end, the link to it."""

    async def charge(self, key: KeySettings, requests: int, tokens: int) -> Balance:
        """Add both amounts if both fit, and otherwise neither."""

    def adjust(self, name: str, tokens: int) -> None:
        """Correct an earlier charge, up or down. This may take a key past its limit."""


@dataclass
class _Bucket:
    limit: int = 0
    used: float = 0.0
    updated_s: float = 0.0

    def drain(self, now_s: float) -> None:
        drained = (now_s - self.updated_s) * self.limit / WINDOW_S
        self.used, self.updated_s = max(0.0, self.used - drained), now_s

    def fits(self, amount: int) -> bool:
        return not (self.limit and amount) or self.used + amount <= self.limit

    def add(self, amount: int) -> None:
        self.used = max(0.0, self.used + amount) if self.limit else 0.0


class RateLimiter:
    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        self._clock_s = clock_s
        self._requests: defaultdict[str, _Bucket] = defaultdict(_Bucket)
        self._tokens: defaultdict[str, _Bucket] = defaultdict(_Bucket)

    async def charge(self, key: KeySettings, requests: int, tokens: int) -> Balance:
        return self.charge_now(key, requests, tokens)

    def charge_now(self, key: KeySettings, requests: int, tokens: int) -> Balance:
        request_bucket, token_bucket = self._requests[key.name], self._tokens[key.name]
        for bucket, limit in ((request_bucket, key.rpm), (token_bucket, key.tpm)):
            bucket.drain(self._clock_s())
            bucket.limit = limit
        if is_accepted := request_bucket.fits(requests) and token_bucket.fits(tokens):
            request_bucket.add(requests)
            token_bucket.add(tokens)
        return Balance(is_accepted, request_bucket.used, token_bucket.used)

    def adjust(self, name: str, tokens: int) -> None:
        bucket = self._tokens[name]
        bucket.drain(self._clock_s())
        bucket.add(tokens)
