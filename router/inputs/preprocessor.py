"""Decides where a call is parsed and tokenized, so that a large call delays no small one."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from phasesplit.core.errors import PhasesplitError, StartupError
from phasesplit.core.host.topology import usable_cores
from router import limits
from router.inputs.grammars import Grammar
from router.inputs.sandbox import Sandbox, TaskLimits
from router.inputs.validation import NeedsSandbox, Validator

Result = TypeVar("Result")

_PARSE_LIMITS = TaskLimits(limits.SANDBOX_CPU_S, limits.SANDBOX_MEMORY_BYTES)
_GRAMMAR_LIMITS = TaskLimits(limits.GRAMMAR_CPU_S, limits.GRAMMAR_MEMORY_BYTES)
_CHECKED_GRAMMARS = 4096


class FairSlots:
    """Limits how many tasks run at once. One tenant may use only half of the slots."""

    def __init__(self, slots_per_tenant: int) -> None:
        self._slots_per_tenant = slots_per_tenant
        self._all = asyncio.Semaphore(2 * slots_per_tenant)
        self._by_tenant: WeakValueDictionary[bytes, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, tenant: bytes) -> AsyncIterator[None]:
        own = self._by_tenant.setdefault(tenant, asyncio.Semaphore(self._slots_per_tenant))
        async with own, self._all:
            yield


class Preprocessor:
    """Work that is waiting or is in the sandbox is dropped when its caller leaves."""

    def __init__(
        self,
        folder: Path,
        prefix_cache: bool,
        chat_template: str,
        parser_modules: Sequence[str],
        processes: int = 1,
    ) -> None:
        """`processes` is the number of front ends that share this machine's cores."""
        slots = min(max(2, usable_cores() // 2 // processes), 8)
        self.validator = Validator(folder, prefix_cache, chat_template)
        load = partial(Validator, folder, prefix_cache, chat_template, is_sandboxed=True)
        self.sandbox = Sandbox(load, parser_modules)
        self._threads = ThreadPoolExecutor(2 * slots, "tokenize")
        # Each kind of work has its own slots, so that it never waits behind a slower kind.
        self._small, self._large, self._grammars = (FairSlots(slots) for _ in range(3))
        self._valid_grammars: set[bytes] = set()

    async def wait_for_sandbox(self) -> None:
        """Return once the fork server has loaded, so that no call has to wait for that."""
        try:
            await self.sandbox.run(bool, _PARSE_LIMITS, "The router's sandbox")
        except PhasesplitError as error:
            raise StartupError(str(error)) from None

    async def run(
        self, parse: Callable[[Validator], Result], size_bytes: int, tenant: bytes
    ) -> Result:
        """`parse` and its result must be picklable, and it must be safe to call twice."""
        with suppress(NeedsSandbox):
            if size_bytes <= limits.MAX_INLINE_BYTES:
                return parse(self.validator)
            if size_bytes <= limits.MAX_THREAD_BYTES:
                async with self._small.hold(tenant):
                    return await asyncio.wrap_future(self._threads.submit(parse, self.validator))
        async with self._large.hold(tenant):
            return await self.sandbox.run(parse, _PARSE_LIMITS, "Reading the request")

    async def check_grammar(self, grammar: Grammar, tenant: bytes) -> None:
        """Compile a new grammar in the sandbox, so that no worker gets one that would crash it."""
        # By tenant, so that one caller cannot tell from timing which grammars another has used.
        digest = sha256(tenant + grammar.text.encode()).digest()
        if digest in self._valid_grammars:
            return
        async with self._grammars.hold(tenant):
            if digest not in self._valid_grammars:
                check = partial(Validator.check_grammar, grammar=grammar)
                await self.sandbox.run(check, _GRAMMAR_LIMITS, "Compiling the structured output")
        if len(self._valid_grammars) == _CHECKED_GRAMMARS:
            self._valid_grammars.clear()
        self._valid_grammars.add(digest)
