"""Runs the `phasesplit` command as users do."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "phasesplit_app"]


def phasesplit(*arguments, command=COMMAND, **options):
    line = [*command, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, check=False, **options)


def assert_short_error(result, message):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.search(f"^error: .*{message}", result.stderr, re.M), result.stderr


class Server:
    """A `serve`, `worker` or `router` process, in a process group of its own."""

    def __init__(self, *arguments, command=COMMAND, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "stderr")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
                **options,
            )
        self._address = None

    @property
    def address(self):
        """Waits for the ready line."""
        if self._address is None:
            line = self.process.stdout.readline()
            assert line.startswith("ready grpc="), self.log
            self._address = line.split()[1].removeprefix("grpc=")
            self.url = "http://" + line.split()[-1].removeprefix("http=")
        return self._address

    @property
    def log(self):
        return self._log.read_text()

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            family = self.family()
            self.process.send_signal(signal.SIGTERM)
            for survivor in psutil.wait_procs(family, timeout=20)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    survivor.kill()
        self.process.communicate()
        self._folder.cleanup()


def command_line(process):
    """Empty for a process that has just ended, as Ray's idle workers may at any time."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
