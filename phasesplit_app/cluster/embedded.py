"""Starts a private Ray that contacts nothing outside this machine."""

import contextlib
import ctypes
import logging
import os
import signal
import site
import sys
from collections.abc import Iterator

import psutil

from phasesplit.core.machine import cache_folder, cache_home

# No tensor goes through Ray, so its object store gets about the least that it accepts.
_OBJECT_STORE_BYTES = 80 << 20
_PR_SET_CHILD_SUBREAPER = 36


def offline_environment() -> dict[str, str]:
    """The variables under which Ray stays on loopback.

    Even with usage statistics off, a Ray head asks cloud metadata addresses where it is running,
    unless its home folder holds a launcher config. So it gets a home of its own.
    """
    home = cache_folder("ray-home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        # These three would otherwise move with the home folder.
        "XDG_CACHE_HOME": str(cache_home()),
        "HF_HOME": os.environ.get("HF_HOME", str(cache_home() / "huggingface")),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Where a head reports that reporting is off: the discard port.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextlib.contextmanager
def embedded_ray(actors: int) -> Iterator[int]:
    """Yield the number of GPUs that it found."""
    assert "ray" not in sys.modules, "Ray reads these variables when it is imported"
    os.environ.update(offline_environment())
    # Ray would give its actors so low a priority that any other busy process starves them.
    os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    if sys.platform == "linux":
        # Ray's orphans then become our children, where they can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        ray.init(
            address="local",
            num_cpus=actors,  # Ray starts this many processes ahead of need.
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
        yield int(ray.cluster_resources().get("GPU", 0))
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ray.shutdown(wait_for_processes=True)
        _kill_descendants()


def _kill_descendants() -> None:
    """Ray's own shutdown misses processes if it is interrupted while it starts."""
    for _ in range(3):  # One may have started another just before it was killed.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)
