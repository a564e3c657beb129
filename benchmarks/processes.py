"""Starts the product's own commands for a benchmark."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def running(*arguments: str, environment: Mapping[str, str] | None = None) -> Iterator[str]:
    """Run a `phasesplit` server command on a free port, and yield its address."""
    command = [sys.executable, "-m", "phasesplit_app", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            ready = process.stdout.readline().split()
            if not ready:
                sys.exit(f"`phasesplit {arguments[0]}` did not start.")
            yield ready[1].removeprefix("grpc=")
        finally:
            process.terminate()
