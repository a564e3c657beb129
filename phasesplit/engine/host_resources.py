"""Divides a machine's cores and memory between the CPU workers on it, however they were started."""

import contextlib
import fcntl
import mmap
import os
import struct
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from phasesplit.core.host.topology import allowed_cpus, numa_node_cores, usable_cores

_RESCAN_EVERY_S = 1.0
# A worker's file is these 64-bit words, and then the numbers of its CPUs as text.
_HEADER = struct.Struct("3q")
_IS_BUSY, _FIXED_THREADS, _POOL_BYTES = range(3)


class ThreadBudget:
    """How many CPU threads a worker's kernels use. Here the number is fixed, as for a GPU."""

    def __init__(self, count: int) -> None:
        self._count = count

    def set_busy(self, is_busy: bool) -> None:
        """Say whether the worker is computing. While it is not, others may use its cores."""

    def available(self) -> int:
        """The number to use now. It may change at any time: the CPU kernels allow that."""
        return self._count

    def guaranteed(self) -> int:
        """The number when every worker on the machine is busy."""
        return self._count

    def maximum(self) -> int:
        """The number when every other worker is idle."""
        return self._count


class _Worker(NamedTuple):
    name: str
    header: memoryview
    """Shared memory, so it is always current."""
    cpus: frozenset[str]


class HostResources(ThreadBudget):
    """The busy workers share the cores equally, so an idle worker's cores are lent to the others.

    Each worker describes itself in a file, which the others map into memory. It holds a lock on
    the file, and the lock ends with the process.
    """

    def __init__(
        self, fixed_threads: int | None = None, folder: Path | None = None, ranks: int = 1
    ) -> None:
        """Thread counts are for each of the worker's `ranks`, which divide its share equally."""
        self._ranks = ranks
        self._folder = folder or Path(tempfile.gettempdir(), f"phasesplit-workers-{os.getuid()}")
        self._cores, self._node_cores = usable_cores(), numa_node_cores()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self._folder)
        cpus = " ".join(map(str, allowed_cpus()))
        with os.fdopen(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(_HEADER.pack(True, (fixed_threads or 0) * ranks, 0) + cpus.encode())
            # The mapping keeps the file open, and so locked.
            self._own = _mapped(Path(f"{name}.worker"), descriptor, mmap.ACCESS_WRITE)
        # Named only once it is locked, or another worker could take it for a dead one's.
        Path(name).rename(f"{name}.worker")
        self._sharing_cpus = [self._own]
        self._scanned_at_s = -_RESCAN_EVERY_S

    def set_busy(self, is_busy: bool) -> None:
        self._own.header[_IS_BUSY] = is_busy

    def available(self) -> int:
        workers = self._overlapping_workers()
        busy = [each for each in workers if each is self._own or each.header[_IS_BUSY]]
        return min(self._share_among(busy), self.maximum())

    def guaranteed(self) -> int:
        return self._share_among(self._overlapping_workers())

    def maximum(self) -> int:
        # Borrowing stops at one NUMA node's cores. More threads must read weights across nodes.
        return max(self.guaranteed(), min(self._share_among([self._own]), self._node_cores))

    def claim_pool(self, size_bytes: int) -> None:
        self._own.header[_POOL_BYTES] = size_bytes

    def pools(self) -> list[int]:
        """Each worker's KV pool size in bytes, or 0 if it is still starting.

        The system counts a pool's memory as free until it is written to, so workers must tell each
        other.
        """
        return [worker.header[_POOL_BYTES] for worker in self._live_workers()]

    def _share_among(self, workers: list[_Worker]) -> int:
        if fixed_threads := self._own.header[_FIXED_THREADS]:
            return fixed_threads // self._ranks
        cores = self._cores - sum(each.header[_FIXED_THREADS] for each in workers)
        sharing = [each.name for each in workers if not each.header[_FIXED_THREADS]]
        share, left_over = divmod(cores, len(sharing))
        return max(1, (share + (sharing.index(self._own.name) < left_over)) // self._ranks)

    def _overlapping_workers(self) -> list[_Worker]:
        """The workers that may run on any of this one's CPUs, in an order that all agree on."""
        if time.monotonic() - self._scanned_at_s >= _RESCAN_EVERY_S:
            workers = self._live_workers()
            self._sharing_cpus = [each for each in workers if each.cpus & self._own.cpus]
            self._scanned_at_s = time.monotonic()
        return self._sharing_cpus

    def _live_workers(self) -> list[_Worker]:
        workers = [self._own]
        for path in self._folder.glob("*.worker"):
            if path.name == self._own.name:
                continue
            # Another worker may clear a dead one's file away first.
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    workers.append(_mapped(path, file.fileno(), mmap.ACCESS_READ))
                else:
                    path.unlink()
        return sorted(workers, key=lambda worker: worker.name)


def _mapped(path: Path, descriptor: int, access: int) -> _Worker:
    content = memoryview(mmap.mmap(descriptor, 0, access=access))
    cpus = frozenset(str(content[_HEADER.size :], "ascii").split())
    return _Worker(path.name, content[: _HEADER.size].cast("q"), cpus)
