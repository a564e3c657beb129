"""Tells a hung engine from one that is idle or slow."""

import asyncio
import time

from phasesplit.core.errors import PhasesplitError

HUNG_AFTER_S = 4.0
COMPUTING_ALLOWANCE_S = 60.0
"""For one layer, or for compiling a kernel, as long as the engine's thread is really at work."""
_CHECK_EVERY_S = 0.25
_WORKING_CPU_SHARE = 0.02


class EngineHung(PhasesplitError):
    pass


class Watchdog:
    def __init__(self) -> None:
        self.is_busy = False
        self._has_advanced = False

    def advance(self) -> None:
        """For any thread to call, whenever a layer is done."""
        self._has_advanced = True

    async def watch(self, thread_id: int) -> None:
        """Run until the engine hangs."""
        cpu_clock = time.pthread_getcpuclockid(thread_id)
        # Checks are counted and not timed, or a process that had been frozen would blame itself.
        stuck_s = asleep_s = cpu_s = 0.0
        while asleep_s < HUNG_AFTER_S and stuck_s < COMPUTING_ALLOWANCE_S:
            await asyncio.sleep(_CHECK_EVERY_S)
            earlier_cpu_s, cpu_s = cpu_s, time.clock_gettime(cpu_clock)
            is_stuck, self._has_advanced = self.is_busy and not self._has_advanced, False
            is_asleep = cpu_s - earlier_cpu_s < _WORKING_CPU_SHARE * _CHECK_EVERY_S
            stuck_s = stuck_s + _CHECK_EVERY_S if is_stuck else 0
            asleep_s = asleep_s + _CHECK_EVERY_S if is_stuck and is_asleep else 0
        raise EngineHung(f"The engine has finished no layer for {stuck_s:g} s.")
