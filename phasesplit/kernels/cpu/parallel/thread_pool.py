"""A work-stealing pool of persistent threads, which run kernel launches without the GIL.

The thread that calls `run` is the leader (thread 0), and the others are helpers. For each launch,
the leader gives every thread a contiguous range of tasks. A thread takes its own tasks from the
front, so that it reads weights sequentially, and then steals from the back of the other queues.

A launch ends when all its tasks are done, whichever threads ran them. So a helper that is asleep or
descheduled causes no delay, unless it has already taken a task.
"""

import threading
import weakref

import numba
import numpy as np
from numpy.typing import NDArray

from phasesplit.kernels.cpu.jit import Floats, Pointer, kernel
from phasesplit.kernels.cpu.parallel import atomics
from phasesplit.kernels.cpu.parallel.launch import LAUNCH_WORDS, Launches, count_tasks, run_task
from phasesplit.kernels.cpu.primitives import address, aligned_empty, at, pointer_to

State = NDArray[np.int64]

_MAX_THREADS = 1024
# How long a thread spins before it sleeps. A helper spins long enough to cover the Python code
# between two steps. The leader sleeps sooner: a long wait means that a helper was descheduled, and
# that helper can then use the leader's core.
_HELPER_SPIN_NS = 2_000_000
_LEADER_SPIN_NS = 500_000
_SPINS_PER_YIELD = 32

# Shared state is in rows of 128 bytes, to avoid false sharing: processors fetch cache lines in
# pairs.
_ROW_WORDS = 16
# The first row describes the current launch, and the second counts its unfinished tasks.
_LAUNCH, _THREADS, _SCRATCH, _SCRATCH_FLOATS = range(4)
_UNFINISHED = _ROW_WORDS
# Then each thread has a row. Its queue is a range of tasks, as `end << 32 | first`, or 0 if empty.
_QUEUE, _ASLEEP, _SEMAPHORE = range(3)
_STOP = -1
"""Placed in a helper's queue to make its thread exit."""


class ThreadPool:
    def __init__(self) -> None:
        self.threads = 1
        """How many threads `run` uses, the caller included. May be set at any time."""
        self._state = aligned_empty((2 + _MAX_THREADS, _ROW_WORDS), np.int64)
        self._state[:] = 0
        self._scratch = aligned_empty((1, 0), np.float32)
        self._helpers: list[threading.Thread] = []
        self._running = threading.Lock()
        _prepare(self._state)
        weakref.finalize(self, _stop_helpers, self._state, self._helpers)

    def run(self, launches: Launches, scratch_floats: int) -> None:
        """Run launches in order. Each one sees everything that the earlier ones wrote."""
        with self._running:
            threads = min(self.threads, _MAX_THREADS)
            while len(self._helpers) < threads - 1:
                self._start_helper()
            rows, floats = self._scratch.shape
            if rows < threads or floats < scratch_floats:
                floats = max(floats, scratch_floats + -scratch_floats % 32)
                self._scratch = aligned_empty((max(rows, threads), floats), np.float32)
            _run_leader(self._state, launches, threads, self._scratch)

    def _start_helper(self) -> None:
        arguments = (self._state, len(self._helpers) + 1)
        # Compile now, so that a failure reaches the caller, and the finalizer never compiles.
        for function in (_run_helper, _stop):
            function.compile(tuple(map(numba.typeof, arguments)))  # type: ignore[union-attr]
        helper = threading.Thread(
            None, _run_helper, f"kernels-{arguments[1]}", arguments, daemon=True
        )
        helper.start()
        self._helpers.append(helper)


def _stop_helpers(state: State, helpers: list[threading.Thread]) -> None:
    for thread in range(1, len(helpers) + 1):
        _stop(state, thread)


@kernel
def _word(state: Pointer, thread: int, word: int) -> Pointer:
    return at(state, (2 + thread) * _ROW_WORDS + word)


@kernel
def _prepare(state: State) -> None:
    for thread in range(_MAX_THREADS):
        atomics.sem_init(_word(at(state, 0), thread, _SEMAPHORE))


@kernel
def _stop(state: State, thread: int) -> None:
    atomics.exchange(_word(at(state, 0), thread, _QUEUE), _STOP)
    _wake(at(state, 0), thread)


@kernel
def _run_leader(array: State, launches: Launches, threads: int, scratch: Floats) -> None:
    state = at(array, 0)
    state[_SCRATCH], state[_SCRATCH_FLOATS] = address(at(scratch, 0)), scratch.shape[1]
    for index in range(len(launches)):
        launch = at(launches, index * LAUNCH_WORDS)
        tasks = count_tasks(launch)
        active_threads = min(threads, tasks)
        if active_threads <= 1:
            for task in range(tasks):
                run_task(launch, task, at(scratch, 0))
            continue
        state[_LAUNCH], state[_THREADS], state[_UNFINISHED] = address(launch), active_threads, tasks
        for thread in range(active_threads):
            first, end = tasks * thread // active_threads, tasks * (thread + 1) // active_threads
            atomics.exchange(_word(state, thread, _QUEUE), end << 32 | first)
            _wake(state, thread)
        _run_tasks(state, 0, _take_task(state, 0, False))
        _wait(state, 0, at(state, _UNFINISHED), True, _LEADER_SPIN_NS)


@kernel
def _run_helper(array: State, thread: int) -> None:
    state = at(array, 0)
    queue = _word(state, thread, _QUEUE)
    while True:
        _wait(state, thread, queue, False, _HELPER_SPIN_NS)
        if atomics.load(queue) == _STOP:
            return
        # Take a task before reading the launch: while it is unfinished, the launch cannot change.
        task = _take_task(state, thread, False)
        if task >= 0:
            _run_tasks(state, thread, task)


@kernel
def _run_tasks(state: Pointer, thread: int, task: int) -> None:
    """Run `task` (unless negative), then this thread's other tasks, then any that it can steal."""
    launch, threads = pointer_to(np.int64, state[_LAUNCH]), state[_THREADS]
    scratch = at(pointer_to(np.float32, state[_SCRATCH]), thread * state[_SCRATCH_FLOATS])
    done = empty_queues = 0
    while empty_queues < threads:
        if task >= 0:
            run_task(launch, task, scratch)
            done += 1
        task = _take_task(state, (thread + empty_queues) % threads, empty_queues > 0)
        empty_queues += task < 0
    if atomics.fetch_add(at(state, _UNFINISHED), -done) == done:
        _wake(state, 0)


@kernel
def _take_task(state: Pointer, owner: int, from_back: bool) -> int:
    """Remove a task from a thread's queue and return it, or -1 if there is none."""
    queue = _word(state, owner, _QUEUE)
    while True:
        old = atomics.load(queue)
        if old <= 0:
            return -1
        first, end = old & 0xFFFFFFFF, old >> 32
        rest = 0 if end - first == 1 else old - (1 << 32) if from_back else old + 1
        if atomics.compare_and_swap(queue, old, rest):
            task: int = end - 1 if from_back else first
            return task


@kernel
def _wait(state: Pointer, thread: int, word: Pointer, for_zero: bool, spin_ns: int) -> None:
    """Wait until `word` is zero (if `for_zero`) or non-zero. Its writer must call `_wake`."""
    asleep, spins, deadline_ns = _word(state, thread, _ASLEEP), 0, 0
    while (atomics.load(word) == 0) != for_zero:
        atomics.pause()
        spins += 1
        if spins == _SPINS_PER_YIELD:
            deadline_ns = atomics.monotonic_ns() + spin_ns
        elif spins % _SPINS_PER_YIELD == 0:
            # Yield the CPU, because the awaited thread may be queued on this same one.
            atomics.sched_yield()
            if atomics.monotonic_ns() > deadline_ns:
                # Set the flag before the final check, so that no wake-up is lost.
                atomics.exchange(asleep, 1)
                if (atomics.load(word) == 0) != for_zero:
                    atomics.sem_wait(_word(state, thread, _SEMAPHORE))
                atomics.exchange(asleep, 0)


@kernel
def _wake(state: Pointer, thread: int) -> None:
    asleep = _word(state, thread, _ASLEEP)
    if atomics.load(asleep) and atomics.exchange(asleep, 0):
        atomics.sem_post(_word(state, thread, _SEMAPHORE))
