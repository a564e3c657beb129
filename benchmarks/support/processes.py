"""Runs `phasesplit` commands as subprocesses, and reads their peak memory."""

import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

COMMAND = (sys.executable, "-m", "phasesplit_app")
FIXED_SPLIT = ("--policy", "static", "--no-prefix-cache")
"""Flags that make every request prefill in full and transfer all of its KV."""


class RunningServer(NamedTuple):
    pid: int
    grpc: str
    http: str = ""


@contextmanager
def running(
    *arguments: str, environment: Mapping[str, str] | None = None, launcher: Sequence[str] = COMMAND
) -> Iterator[RunningServer]:
    """Run a `phasesplit` server command on free ports."""
    command = [*launcher, *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            ready = process.stdout.readline().split()
            if not ready:
                sys.exit(f"`phasesplit {arguments[0]}` did not start.")
            yield RunningServer(process.pid, **dict(word.split("=") for word in ready[1:]))
        finally:
            process.terminate()


def peak_bytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
