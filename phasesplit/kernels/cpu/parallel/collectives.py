"""All-gather between the processes of a CPU worker, through shared memory.

It is made of kernels, so it is recorded and replayed with the rest of a step: each rank writes its
columns to a shared buffer, all wait at a barrier, and each copies the whole result out. Two buffers
are used in turn, so a rank may write the next result while another still reads this one. A third is
for results that are read in place.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from phasesplit.core.sharding import MAX_DEGREE, Shard
from phasesplit.kernels.cpu.jit import Pointer, Stored, kernel
from phasesplit.kernels.cpu.parallel import atomics
from phasesplit.kernels.cpu.parallel.launch import Array, Grid, Task
from phasesplit.kernels.cpu.primitives import at

State = NDArray[np.int64]

_BUFFER_VALUES = 1 << 33
"""Room for any step. Pages that are never written take no memory."""
_TASK_ROWS, _ALL_ROWS = 16, 1 << 40
_SPIN_NS = 2_000_000
_SPINS_PER_YIELD = 32
# The shared state is in rows of 128 bytes, to avoid false sharing. The first row is the group's.
_ROW_WORDS = 16
_ARRIVALS, _IS_RELEASED = range(2)
# Then each rank has a row.
_BARRIERS_PASSED, _ASLEEP, _SEMAPHORE = range(3)
_STATE_WORDS = (1 + MAX_DEGREE) * _ROW_WORDS


class SharedMemoryCollectives:
    is_exact = True

    def __init__(
        self,
        shard: Shard,
        descriptor: int,
        empty: Callable[..., Array],
        launch: Callable[..., None],
    ) -> None:
        """`descriptor` is a file that all ranks share. The callables are the back end's methods."""
        self.shard = shard
        self._empty, self._launch = empty, launch
        os.ftruncate(descriptor, size_bytes := 8 * _STATE_WORDS + 3 * 4 * _BUFFER_VALUES)
        memory = mmap.mmap(descriptor, size_bytes)
        self._state = np.frombuffer(memory, np.int64, _STATE_WORDS)
        self._buffers = np.frombuffer(memory, np.float32, offset=self._state.nbytes)
        # No rank posts to this semaphore before its owner has marked itself asleep.
        self._libc, is_shared = ctypes.CDLL(None), 1
        self._libc.sem_init(self._own_semaphore, is_shared, 0)

    def all_gather(self, x: Array, parts: Sequence[range], in_place: bool = False) -> Array:
        (rank, degree), width, state = self.shard, parts[-1].stop, self._state
        assert x.itemsize == self._buffers.itemsize
        assert len(x) * width <= _BUFFER_VALUES
        first, count = (2, 1) if in_place else (0, 2)
        buffers = self._buffers[first * _BUFFER_VALUES :].view(x.dtype)
        grid, own = Grid(x, _TASK_ROWS), parts[rank]
        self._launch(publish, grid, state, rank, buffers, count, width, x, own.start, len(own))
        self._launch(barrier, Grid(x, _ALL_ROWS), state, rank, degree)
        if in_place:
            return buffers[: len(x) * width].reshape(len(x), width)
        out = self._empty(len(x), width, dtype=x.dtype)
        self._launch(collect, grid, state, rank, buffers, width, out)
        return out

    def all_reduce(self, x: Array) -> Array:
        raise AssertionError("A sum over ranks would depend on the degree.")

    def release(self) -> None:
        """Stop waiting for other ranks, now and later. Results are meaningless from then on."""
        self._state[_IS_RELEASED] = 1
        self._libc.sem_post(self._own_semaphore)

    @property
    def _own_semaphore(self) -> ctypes.c_void_p:
        word = (1 + self.shard.rank) * _ROW_WORDS + _SEMAPHORE
        return ctypes.c_void_p(self._state[word:].ctypes.data)


def publish(
    task: Task,
    state: State,
    rank: int,
    buffers: Stored,
    buffer_count: int,
    width: int,
    x: Stored,
    first_column: int,
    columns: int,
) -> None:
    buffer = at(buffers, _word(state, rank, _BARRIERS_PASSED)[0] % buffer_count * _BUFFER_VALUES)
    for row in range(task.first_row, task.end_row):
        source, target = at(x, row * columns), at(buffer, row * width + first_column)
        for index in range(columns):
            target[index] = source[index]


def barrier(task: Task, state: State, rank: int, degree: int) -> None:
    """Wait until every rank has arrived. It spins at first, because ranks have equal work."""
    passed, asleep = _word(state, rank, _BARRIERS_PASSED), _word(state, rank, _ASLEEP)
    passed[0] += 1
    needed = passed[0] * degree
    if atomics.fetch_add(at(state, _ARRIVALS), 1) + 1 == needed:
        for other in range(degree):
            other_asleep = _word(state, other, _ASLEEP)
            if atomics.load(other_asleep) and atomics.exchange(other_asleep, 0):
                atomics.sem_post(_word(state, other, _SEMAPHORE))
    spins, deadline_ns = 0, atomics.monotonic_ns() + _SPIN_NS
    while _must_wait(state, needed):
        atomics.pause()
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:
            atomics.sched_yield()  # The awaited rank may be queued on this same CPU.
            if atomics.monotonic_ns() > deadline_ns:
                # Set the flag before the final check, so that no wake-up is lost.
                atomics.exchange(asleep, 1)
                if _must_wait(state, needed):
                    atomics.sem_wait(_word(state, rank, _SEMAPHORE))
                atomics.exchange(asleep, 0)


def collect(task: Task, state: State, rank: int, buffers: Stored, width: int, out: Stored) -> None:
    buffer = at(buffers, (_word(state, rank, _BARRIERS_PASSED)[0] - 1) % 2 * _BUFFER_VALUES)
    source, target = at(buffer, task.first_row * width), at(out, task.first_row * width)
    for index in range((task.end_row - task.first_row) * width):
        target[index] = source[index]


@kernel
def _word(state: Pointer, rank: int, word: int) -> Pointer:
    return at(state, (1 + rank) * _ROW_WORDS + word)


@kernel
def _must_wait(state: Pointer, needed_arrivals: int) -> bool:
    is_released = atomics.load(at(state, _IS_RELEASED)) != 0
    return bool(atomics.load(at(state, _ARRIVALS)) < needed_arrivals and not is_released)
