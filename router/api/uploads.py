"""Bounds the memory and the time that callers can take with bodies that are not yet parsed."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from phasesplit.core.errors import CallerTooSlow, Overloaded
from router import limits

_SMALL_BODY_HEADROOM = 1.25
"""Small bodies may exceed the budget by this factor, so that large ones never lock them out."""

Resize = Callable[[int], None]


class UploadBudget:
    def __init__(self, processes: int = 1) -> None:
        """Each of several front ends gets an equal part of the budget."""
        self.processes = processes
        self.total_bytes = 0
        self._tenant_bytes: Counter[bytes] = Counter()

    @contextmanager
    def hold(self, tenant: bytes) -> Iterator[Resize]:
        """Yield a function that sets one body's size, or raises Overloaded if it does not fit."""
        held_bytes = 0

        def resize(size_bytes: int) -> None:
            nonlocal held_bytes
            more_bytes = size_bytes - held_bytes
            is_small = size_bytes <= limits.MAX_THREAD_BYTES
            budget_bytes = limits.MAX_UPLOAD_BYTES // self.processes
            limit_bytes = budget_bytes * (_SMALL_BODY_HEADROOM if is_small else 1)
            used_bytes = max(
                self.total_bytes + more_bytes, 2 * (self._tenant_bytes[tenant] + more_bytes)
            )
            # A tenant's only body always fits, so that other tenants cannot lock it out.
            is_only_body = self._tenant_bytes[tenant] == held_bytes
            if more_bytes > 0 and used_bytes > limit_bytes and not is_only_body:
                raise Overloaded(
                    "Too many large requests are being uploaded at once. The limit is "
                    f"{budget_bytes // 2 >> 20} MiB for one key, and twice that in all"
                    f"{', on each front end' if self.processes > 1 else ''}. Try again later."
                )
            self.total_bytes += more_bytes
            self._tenant_bytes[tenant] += more_bytes
            held_bytes = size_bytes

        try:
            yield resize
        finally:
            resize(0)

    @asynccontextmanager
    async def reading(self, tenant: bytes) -> AsyncIterator[Resize]:
        """As `hold`, with the deadline for a body to arrive."""
        try:
            with self.hold(tenant) as resize:
                async with asyncio.timeout(limits.UPLOAD_TIMEOUT_S):
                    yield resize
        except TimeoutError:
            raise CallerTooSlow(
                f"The request did not arrive within the limit of {limits.UPLOAD_TIMEOUT_S:g} s."
            ) from None
