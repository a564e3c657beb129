"""Runs other people's programs: checkers to their end, and servers on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

NODE_MODULES = Path(__file__).parents[2] / ".venv-deploy/node_modules"


def find(name):
    """A missing program fails the test, since a skipped check would look like a passed one."""
    path = os.pathsep.join([str(NODE_MODULES / ".bin"), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.fail(
        f"{name} is not installed. docs/containers.md lists what these checks need.", pytrace=False
    )


def call(name, *arguments, **options):
    line = [find(name), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, check=False, **options)


def check(name, *arguments, **options):
    """Return the output of a program that must succeed."""
    result = call(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def running(name, *arguments):
    """pytest captures its output, and shows it if the test fails."""
    with subprocess.Popen([find(name), *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
