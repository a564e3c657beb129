"""`phasesplit worker` with a Python thread that measures how much it is kept from the GIL.

The first argument is a folder. A probe runs while a file of its name is there, and then writes its
result to that name with `.result` appended. `--separate-hosts` hides shared memory from the worker.
"""

import resource
import runpy
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

_SAMPLE_EVERY_S = 0.001


def sampling(flag: Path) -> float:
    """The share of moments at which another thread holds the GIL. It hardly slows a transfer."""
    samples = blocked = 0
    while flag.exists():
        for _ in range(50):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(_SAMPLE_EVERY_S)
            # The sleep is one voluntary context switch, and a wait for the GIL is another.
            blocked += resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before + 1
            samples += 1
    return blocked / samples


def spinning(flag: Path) -> float:
    """The share of its time for which a thread that always runs Python is blocked."""

    def runnable_s() -> float:
        running_ns, queued_ns, _ = Path("/proc/thread-self/schedstat").read_text().split()
        return (int(running_ns) + int(queued_ns)) / 1e9

    began_s, before_s = time.perf_counter(), runnable_s()
    while flag.exists():
        for _ in range(1_000_000):
            pass
    return 1 - (runnable_s() - before_s) / (time.perf_counter() - began_s)


PROBES: dict[str, Callable[[Path], float]] = {"sampling": sampling, "spinning": spinning}


def _watch(folder: Path) -> None:
    while True:
        for name, probe in PROBES.items():
            if (folder / name).exists():
                (folder / "partial").write_text(str(probe(folder / name)))
                (folder / "partial").rename(folder / f"{name}.result")
        time.sleep(0.02)


if __name__ == "__main__":
    threading.Thread(target=_watch, args=[Path(sys.argv.pop(1))], daemon=True).start()
    if "--separate-hosts" in sys.argv:
        sys.argv.remove("--separate-hosts")
        target = "phasesplit.kv_transfer.direct.transport.connect_shared_memory"
        patch(target, side_effect=ConnectionRefusedError).start()
    runpy.run_module("phasesplit_app", run_name="__main__")
