"""Runs trials in other processes, one for each core."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from phasesplit_app.planner.search import Simulate
from phasesplit_app.planner.trial import Layout, Scenario, Trial

_MAX_PROCESSES = 6
"""No search has more trials open at once."""
_scenario: Scenario


@contextmanager
def simulation_pool(scenario: Scenario) -> Iterator[Simulate]:
    processes = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    with multiprocessing.get_context("spawn").Pool(processes, _prepare, (scenario,)) as pool:
        yield lambda layout, rate: pool.apply(_run, (layout, rate))


def _prepare(scenario: Scenario) -> None:
    global _scenario
    _scenario = scenario
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends them.
    gc.disable()  # It would walk through every prompt's tokens again and again.


def _run(layout: Layout, rate: float) -> Trial:
    gc.collect()
    return _scenario.run(layout, rate)
