"""A thread pool for llguidance, with large stacks and a limit on each tenant's threads."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

Result = TypeVar("Result")

STACK_BYTES = 256 << 20
"""llguidance recurses as deep as a grammar nests, and a stack overflow would end the process.

The router checks each grammar on an ordinary stack, so this is a wide margin. It is virtual memory.
"""

_stack_size_lock = threading.Lock()

_Call = tuple[Future[Any], Callable[[], Any]]


@dataclass
class _TenantCalls:
    waiting: dict[Hashable, deque[_Call]] = field(default_factory=dict)
    """By key. Keys take turns."""
    running_keys: set[Hashable] = field(default_factory=set)


class GrammarThreads:
    """A call counts against its tenant until its thread returns, even if it was cancelled."""

    def __init__(self, name: str, max_threads: int, threads_per_tenant: int) -> None:
        self._executor = ThreadPoolExecutor(max_threads, name)
        self._threads_per_tenant = threads_per_tenant
        self._tenants: dict[bytes, _TenantCalls] = {}
        self._lock = threading.Lock()
        """A thread starts its tenant's next call itself, without a round trip to the event loop."""

    async def run(self, tenant: bytes, key: Hashable, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread. A tenant's calls with equal keys run one at a time, in order."""
        future: Future[Result] = Future()
        with self._lock:
            calls = self._tenants.setdefault(tenant, _TenantCalls())
            calls.waiting.setdefault(key, deque()).append((future, work))
            self._start_waiting(tenant)
        return await asyncio.wrap_future(future)

    def _start_waiting(self, tenant: bytes) -> None:
        waiting, running_keys = self._tenants[tenant].waiting, self._tenants[tenant].running_keys
        while len(running_keys) < self._threads_per_tenant:
            if (key := next((each for each in waiting if each not in running_keys), None)) is None:
                break
            queue = waiting.pop(key)
            call = queue.popleft()
            if queue:
                waiting[key] = queue
            running_keys.add(key)
            # `submit` may start a thread, and Python has only a process-wide stack size.
            with _stack_size_lock:
                default_bytes = threading.stack_size(STACK_BYTES)
                try:
                    self._executor.submit(self._run_call, tenant, key, call)
                finally:
                    threading.stack_size(default_bytes)
        if not running_keys:
            del self._tenants[tenant]

    def _run_call(self, tenant: bytes, key: Hashable, call: _Call) -> None:
        future, work = call
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        except BaseException as panic:  # A panic in Rust is not an Exception.
            future.set_exception(RuntimeError(f"llguidance panicked: {panic}"))
        finally:
            with self._lock:
                self._tenants[tenant].running_keys.remove(key)
                self._start_waiting(tenant)
