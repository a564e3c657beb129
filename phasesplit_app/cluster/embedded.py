"""Starts a private Ray that contacts nothing outside this machine."""

import logging
import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from phasesplit.core.machine import cache_folder, cache_home

# No tensor goes through Ray, so its object store gets about the least that it accepts.
_OBJECT_STORE_BYTES = 80 << 20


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


@contextmanager
def embedded_ray(actors: int) -> Iterator[None]:
    assert "ray" not in sys.modules, "Ray reads these variables when it is imported"
    os.environ.update(offline_environment())
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=actors,  # Ray starts this many processes ahead of need.
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
        yield
    finally:
        ray.shutdown(wait_for_processes=True)
