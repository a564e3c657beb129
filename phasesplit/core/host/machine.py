"""This process's cache folder, and its settings for memory, open files and garbage collection."""

import contextlib
import ctypes
import gc
import os
import platform
import resource
import tempfile
from pathlib import Path

import psutil

from phasesplit.core.errors import StartupError
from phasesplit.core.host.topology import allowed_cpus

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MANY_FILES = 65_536


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def cache_folder(*parts: str) -> Path:
    folder = cache_home().joinpath("phasesplit", *parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(
            f"Cannot write to {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder


def allow_many_files() -> int:
    """Raise the limit on open files, since each stream may take a socket. Return the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _MANY_FILES if hard == resource.RLIM_INFINITY else min(_MANY_FILES, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


def keep_freed_memory() -> None:
    """Have glibc reuse large freed buffers. By default, each KV frame would fault in new pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # Return the memory that start-up has freed.
        libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def collect_rarely() -> None:
    """Collect garbage less often. At the default rate it takes a fifth of a large import."""
    gc.set_threshold(20_000)


def tune_for_many_streams() -> None:
    """Set up a process that handles a message for every token. Call it after the imports."""
    # A full collection would pause every stream.
    gc.freeze()
    collect_rarely()
    if len(allowed_cpus()) == 1 and hasattr(os, "SCHED_BATCH"):
        # On one CPU, gRPC's thread would otherwise preempt the event loop for each message, and
        # then only wait for the GIL.
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


def format_bytes(size_bytes: float) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6)):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:,.1f} {unit}"
    return f"{size_bytes / 1e3:.1f} kB"
