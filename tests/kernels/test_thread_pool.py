"""The thread pool runs each task once, keeps launches in order, sleeps when idle, and exits."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from phasesplit.kernels.cpu.parallel import atomics
from phasesplit.kernels.cpu.parallel.launch import Grid, encode
from phasesplit.kernels.cpu.parallel.thread_pool import ThreadPool
from phasesplit.kernels.cpu.primitives import at
from tests.support.cluster import eventually


def add_reversed(task, source, target, rows):
    for row in range(task.first_row, task.end_row):
        task.scratch[0] = source[rows - 1 - row] % 1000
        target[row] += np.int64(task.scratch[0]) + row


def barrier(task, arrived, threads):
    """Waits until `threads` tasks run at once, and counts in `arrived[1]` those that gave up."""
    atomics.fetch_add(at(arrived, 0), 1)
    deadline_ns = atomics.monotonic_ns() + 60 * 10**9
    while atomics.load(at(arrived, 0)) < threads:
        if atomics.monotonic_ns() > deadline_ns:
            atomics.fetch_add(at(arrived, 1), 1)
            return


def run_barrier(pool, threads):
    pool.threads, arrived = threads, np.zeros(2, np.int64)
    pool.run(encode(barrier, Grid(np.empty(threads), 1), (arrived, threads)), 0)
    assert arrived.tolist() == [threads, 0]


def start_helpers(pool, threads):
    before = set(threading.enumerate())
    run_barrier(pool, threads)
    return [each for each in set(threading.enumerate()) - before if "kernels" in each.name]


def is_asleep(thread):
    status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
    return "State:\tS" in status


def check_dependent_launches(pool, thread_counts, rows):
    """Each launch reads what other threads wrote in the one before. A repeated task adds twice."""
    a, b = np.arange(rows), np.zeros(rows, np.int64)
    expected_a, expected_b = a.copy(), b.copy()
    pair = [encode(add_reversed, Grid(a, 2), (*each, rows)) for each in ((a, b), (b, a))]
    for threads in thread_counts:
        pool.threads = threads
        pool.run(np.concatenate(pair * 100), 1)
        for _ in range(100):
            expected_b += expected_a[::-1] % 1000 + np.arange(rows)
            expected_a += expected_b[::-1] % 1000 + np.arange(rows)
        assert np.array_equal(a, expected_a)
        time.sleep(0.001 * (threads % 3))  # Some runs find the helpers spinning, and some asleep.


@pytest.mark.parametrize("rows", [0, 1, 5, 37, 1000])
def test_dependent_launches_are_right_while_the_thread_count_changes(rows):
    check_dependent_launches(ThreadPool(), [1, 2, 8, 3, 2, 1, 3, 8] * 5, rows)


def test_pools_run_concurrently_and_one_pool_accepts_several_callers():
    shared = ThreadPool()
    with ThreadPoolExecutor(4) as callers:
        pools = [shared, shared, ThreadPool(), ThreadPool()]
        list(callers.map(lambda pool: check_dependent_launches(pool, [2, 3, 8] * 5, 37), pools))


def test_helpers_sleep_when_idle_wake_for_work_and_exit_with_their_pool():
    pool = ThreadPool()
    helpers = start_helpers(pool, 3)
    assert len(helpers) == 2
    eventually(lambda: all(map(is_asleep, helpers)))
    assert not start_helpers(pool, 3)
    del pool
    gc.collect()
    eventually(lambda: not any(helper.is_alive() for helper in helpers))


def test_a_non_contiguous_array_is_refused():
    rows = np.zeros(8, np.int64)
    with pytest.raises(ValueError, match="contiguous"):
        encode(add_reversed, Grid(rows, 1), (rows[::2], rows, 4))
