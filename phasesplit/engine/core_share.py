"""Divides a machine's cores between the workers on it, however they were started."""

import fcntl
import os
import tempfile
import time
from pathlib import Path

from phasesplit.core.machine import allowed_cpus, usable_cores

_RECOUNT_EVERY_S = 1.0


class CoreShare:
    """Each worker holds a lock on a file that lists its CPUs. The lock ends with the process.

    The share may change between steps, because no result depends on the thread count.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(tempfile.gettempdir(), f"phasesplit-cores-{os.getuid()}")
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
        if time.monotonic() - self._counted_at_s >= _RECOUNT_EVERY_S:
            workers = sum(map(self._competes, self._folder.glob("*.claim")))
            self._threads = max(1, self._cores // max(1, workers))
            self._counted_at_s = time.monotonic()
        return self._threads

    def _competes(self, path: Path) -> bool:
        try:
            with path.open() as claim:
                try:
                    fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return not self._cpus.isdisjoint(claim.read().split())
            path.unlink()
        except FileNotFoundError:
            pass  # Another worker cleared it away first.
        return False
