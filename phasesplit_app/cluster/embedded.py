"""Starts a private Ray that contacts nothing outside this machine."""

import contextlib
import ctypes
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path

import psutil

from phasesplit.core.errors import StartupError, first_line
from phasesplit.core.host.machine import cache_folder, cache_home
from phasesplit_app.cluster.resources import NICENESS_VARIABLE

# No tensor goes through Ray, so its object store gets about the least that it accepts.
_OBJECT_STORE_BYTES = 80 << 20
_PR_SET_CHILD_SUBREAPER = 36
_START_TIMEOUT_S = 30
"""After a stop signal, how long Ray may take to finish starting."""


def offline_environment() -> dict[str, str]:
    """Return the environment variables that keep Ray on loopback.

    Even with usage statistics off, a Ray head queries cloud metadata addresses to learn where it is
    running, unless its home folder holds a cluster launcher config. So Ray gets a private home
    folder with an empty config.
    """
    home = cache_folder("ray-home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        # These three default to paths under HOME, so pin them to the real home folder.
        "XDG_CACHE_HOME": str(cache_home()),
        "HF_HOME": os.environ.get("HF_HOME", str(cache_home() / "huggingface")),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head reports even that statistics are off. Send that to the local discard port.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextlib.contextmanager
def embedded_ray(actors: int) -> Iterator[int]:
    """Run a private Ray for the body of a `with`, and yield the number of GPUs that it found."""
    assert "ray" not in sys.modules, "Ray reads these variables when it is imported"
    os.environ.update(offline_environment())
    _create_auth_token(Path.home() / ".ray" / "auth_token")
    os.environ.setdefault("RAY_AUTH_MODE", "token")  # Ray has it from 2.52, and by default later.
    os.environ.setdefault(NICENESS_VARIABLE, "0")
    import ray

    if sys.platform == "linux":
        # Adopt Ray's orphaned processes, so that `_kill_descendants` can find them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # On the main thread, Ray would install a SIGTERM handler, and a signal could interrupt it
    # anywhere: the signal might be lost, or Ray be left unable to stop. Ray's processes end with
    # the thread that started them, so it stays.
    with futures.ThreadPoolExecutor(1, "ray-init") as thread:
        starting = thread.submit(
            ray.init,
            address="local",
            num_cpus=actors,  # Ray pre-starts this many processes.
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
        try:
            if error := starting.exception():
                raise StartupError(f"Ray could not start: {first_line(error)}")
            yield int(ray.cluster_resources().get("GPU", 0))
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            if not futures.wait([starting], _START_TIMEOUT_S).done:
                _kill_descendants()
                os._exit(1)  # An orderly exit would wait for that thread.
            ray.shutdown()
            _kill_descendants()


def _create_auth_token(path: Path) -> None:
    """Create Ray's authentication token, unless there is one.

    Ray would create the same file on its first start, and print a line about it.
    """
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # Its mode is 0600.
        file.write(secrets.token_hex(32).encode())
        # Linking is atomic, and never replaces a token that another server is using. If the file
        # system has no hard links, Ray creates the token.
        with contextlib.suppress(OSError):
            os.link(file.name, path)


def _kill_descendants() -> None:
    """Ray's own shutdown misses processes that were still starting, and waits for none."""
    for _ in range(3):  # A process may have started a child just before it was killed.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)
