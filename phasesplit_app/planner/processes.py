"""Runs trials in a pool of processes, one for each core."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.search import Simulate
from phasesplit_app.planner.trial import Layout, Scenario, Trial

_MAX_PROCESSES = 6
"""A search never runs more trials than this at once."""
_scenario: Scenario


@contextmanager
def simulation_pool(scenario: Scenario) -> Iterator[Simulate]:
    """Simulate scenarios that differ from this one only in their hardware."""
    processes = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    with multiprocessing.get_context("spawn").Pool(processes, _prepare, (scenario,)) as pool:
        yield lambda other, layout, rate: pool.apply(_run, (other.hardware, layout, rate))


def _prepare(scenario: Scenario) -> None:
    global _scenario
    _scenario = scenario
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops the pool.
    gc.disable()  # Collections would rescan every prompt. `_run` collects once per trial.


def _run(hardware: tuple[Hardware, Hardware], layout: Layout, rate: float) -> Trial:
    gc.collect()
    return replace(_scenario, hardware=hardware).run(layout, rate)
