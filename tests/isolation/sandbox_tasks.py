"""Tasks for the sandbox's tests. The fork server imports this, so it imports nothing heavy."""

import ctypes
import os
import time
from pathlib import Path

from phasesplit.core.errors import InvalidRequest


def add_to_state(number, state):
    return state + number


def refuse(state):
    raise InvalidRequest("No.")


def have_a_bug(state):
    return 1 / 0


def segfault(state):
    ctypes.string_at(0)


def spin(state):
    while True:
        pass


def allocate(state):
    return len(bytearray(1 << 30))


def write_pid_and_sleep(path, state):
    Path(path).write_text(str(os.getpid()))
    time.sleep(600)
