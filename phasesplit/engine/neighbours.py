"""Divides a machine's cores and memory between the CPU workers on it, however they were started."""

import contextlib
import fcntl
import os
import tempfile
import time
from pathlib import Path

from phasesplit.core.machine import allowed_cpus, usable_cores

_RECOUNT_EVERY_S = 1.0


class Neighbours:
    """Each worker holds a lock on a file of its own. The lock ends with the process.

    The file has a line of the worker's CPUs, and later a line with the size of its KV pool.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(tempfile.gettempdir(), f"phasesplit-workers-{os.getuid()}")
        self._cpus = {str(cpu) for cpu in allowed_cpus()}
        self._cores = usable_cores()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self._folder)
        self._claim = os.fdopen(descriptor, "w")
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        print(*self._cpus, file=self._claim, flush=True)
        # Named only once it is locked, or another worker could take it for a dead one's.
        Path(name).rename(f"{name}.claim")
        self._threads = 1
        self._counted_at_s = -_RECOUNT_EVERY_S

    def threads(self) -> int:
        """The answer may change between steps, because no result depends on it."""
        if time.monotonic() - self._counted_at_s >= _RECOUNT_EVERY_S:
            rivals = sum(not self._cpus.isdisjoint(cpus.split()) for cpus, *_ in self._claims())
            self._threads = max(1, self._cores // max(1, rivals))
            self._counted_at_s = time.monotonic()
        return self._threads

    def claim_pool(self, size_bytes: int) -> None:
        print(size_bytes, file=self._claim, flush=True)

    def pools(self) -> list[int]:
        """Each worker's pool in bytes, or 0 if none yet. Until it fills, a pool looks free."""
        return [sum(map(int, pool)) for _, *pool in self._claims()]

    def _claims(self) -> list[list[str]]:
        claims = []
        for path in self._folder.glob("*.claim"):
            # Another worker may clear a dead one's file away first.
            with contextlib.suppress(FileNotFoundError), path.open() as claim:
                try:
                    fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    claims.append(claim.read().splitlines())
                else:
                    path.unlink()
        return claims
