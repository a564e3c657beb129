"""Detects a hung engine, without mistaking an idle or slow one for it."""

import asyncio
import time
from collections.abc import Callable

from phasesplit.core.errors import PhasesplitError

HUNG_AFTER_S = 4.0
"""The engine is hung if it finishes no layer for this long while its thread uses no CPU."""
COMPUTING_ALLOWANCE_S = 60.0
"""The same limit for a thread that is using CPU, as in a slow layer or a kernel's compilation."""
_CHECK_EVERY_S = 0.25
_WORKING_CPU_SHARE = 0.02


class EngineHung(PhasesplitError):
    pass


class Watchdog:
    def __init__(self) -> None:
        self.is_busy = False
        self._has_advanced = False

    def advance(self) -> None:
        """Record that a layer has finished. Any thread may call this."""
        self._has_advanced = True

    async def watch(self, thread_id: int, other_cpu_s: Callable[[], float] = lambda: 0.0) -> None:
        """Raise `EngineHung` when the engine hangs. `other_cpu_s` is its other ranks' CPU time."""
        cpu_clock = time.pthread_getcpuclockid(thread_id)
        # Count checks instead of reading the clock, so that time spent suspended is not a hang.
        stuck_s = asleep_s = cpu_s = 0.0
        while asleep_s < HUNG_AFTER_S and stuck_s < COMPUTING_ALLOWANCE_S:
            await asyncio.sleep(_CHECK_EVERY_S)
            earlier_cpu_s, cpu_s = cpu_s, time.clock_gettime(cpu_clock) + other_cpu_s()
            is_stuck, self._has_advanced = self.is_busy and not self._has_advanced, False
            is_asleep = cpu_s - earlier_cpu_s < _WORKING_CPU_SHARE * _CHECK_EVERY_S
            stuck_s = stuck_s + _CHECK_EVERY_S if is_stuck else 0
            asleep_s = asleep_s + _CHECK_EVERY_S if is_stuck and is_asleep else 0
        raise EngineHung(f"The engine has finished no layer for {stuck_s:g} s.")
