"""One HTTP or gRPC call, from its arrival to its end. It has one `Generation` per choice."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, Self

from phasesplit.core.errors import CallerTooSlow
from router import limits
from router.api.auth import Caller
from router.api.quota import CallQuota
from router.outputs.generation import Generation


def new_call_id() -> str:
    return secrets.token_hex(12)


class ApiCall:
    """A context manager. On exit it cancels unfinished work, and records the outcome.

    It also ends the call if a write stays blocked, because the caller has stopped reading.
    """

    def __init__(
        self,
        api: str,
        caller: Caller,
        quota: CallQuota,
        timeout_s: float | None,
        record: Callable[["ApiCall", BaseException | None], None],
    ) -> None:
        self.id = new_call_id()
        self.began_s = self.submitted_s = time.monotonic()
        self.deadline_s = None if timeout_s is None else self.began_s + timeout_s
        self.caller = caller
        self.tenant = caller.tenant
        self.quota = quota
        self.generations: list[Generation] = []
        self.prompt_tokens = 0
        """Each prompt counts once, however many choices it has."""
        self.last_write_s = self.began_s
        self._first_choices: list[Generation] = []
        self.api = api
        self._record = record
        self._running = ExitStack()
        self._writing_since_s: float | None = None
        self._timed_out = False

    @property
    def output_tokens(self) -> int:
        return sum(generation.read_tokens for generation in self.generations)

    @property
    def reasoning_tokens(self) -> int:
        return sum(generation.reasoning_tokens for generation in self.generations)

    @property
    def cached_tokens(self) -> int:
        return sum(generation.request.cached_tokens for generation in self._first_choices)

    @property
    def is_writing(self) -> bool:
        return self._writing_since_s is not None

    def add(self, generation: Generation) -> None:
        if generation.request.first_choice is None:
            self.prompt_tokens += len(generation.request.prompt_ids)
            self._first_choices.append(generation)
        self.generations.append(generation)
        self._running.callback(generation.close)

    async def write(self, writing: Awaitable[object]) -> None:
        """Await one write to the caller. A call makes one at a time."""
        self._writing_since_s = self.last_write_s = time.monotonic()
        await writing
        self._writing_since_s = None

    def _check_writes(self, task: asyncio.Task[Any]) -> None:
        """One timer for the whole call costs far less than a timeout around each write."""
        blocked_s = time.monotonic() - (self._writing_since_s or time.monotonic())
        if (left_s := limits.WRITE_TIMEOUT_S - blocked_s) > 0:
            self._timer = task.get_loop().call_later(left_s, self._check_writes, task)
        else:
            self._timed_out = task.cancel()

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        assert self._task
        self._check_writes(self._task)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._timer.cancel()
        self._running.close()
        generated_tokens = sum(len(each.request.tokens) for each in self.generations)
        self.quota.settle(self.prompt_tokens + generated_tokens)
        too_slow = None
        if self._timed_out and self._task and not self._task.uncancel():
            waited = f"{limits.WRITE_TIMEOUT_S:g} s"
            too_slow = CallerTooSlow(
                f"The request was ended, as its reply was unread for {waited}."
            )
        self._record(self, too_slow or error)
        if too_slow:
            raise too_slow
