"""Logging set-up, shared by the command, its child processes and every Ray actor."""

import contextlib
import logging
import os
import sys
from enum import StrEnum
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

_MAX_QUEUED_LINES = 10_000
_PACKAGES = ("phasesplit", "phasesplit_app", "router", "prefill_worker", "decode_worker")
_INHERITED_LEVEL = "_PHASESPLIT_LOG_LEVEL"
"""Passes the level to child processes. It is not the flag's variable, which a flag overrides."""
_FORMAT = "%(asctime)s %(message)s"
_DEBUG_FORMAT = "%(asctime)s.%(msecs)03d %(levelname)s %(name)s[%(process)d] %(message)s"

_log = logging.getLogger(__name__)
_stderr = logging.StreamHandler(sys.stderr)


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class _DroppingHandler(QueueHandler):
    """Drops lines when the queue is full, so that a blocked stderr never stalls a request."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Full):
            super().enqueue(record)


def log_level() -> LogLevel:
    """The level of this process, which is its parent's unless it has been set."""
    return LogLevel(os.environ.get(_INHERITED_LEVEL, LogLevel.INFO))


def configure_logging(level: LogLevel | None = None) -> None:
    """Log to stderr, here and in any child process that calls this with no level.

    The request log is written at every level, by a background thread and with no prefix.
    """
    if level:
        os.environ[_INHERITED_LEVEL] = level
    number = logging.getLevelNamesMapping()[log_level().name]
    line_format = _DEBUG_FORMAT if number == logging.DEBUG else _FORMAT
    _stderr.setFormatter(logging.Formatter(line_format, datefmt="%H:%M:%S"))
    logging.basicConfig(handlers=[_stderr])
    # Libraries' debug lines would bury ours, and may hold keys.
    logging.getLogger().setLevel(max(number, logging.WARNING))
    for name in _PACKAGES:
        logging.getLogger(name).setLevel(number)
    _log.debug("Logging at the level debug")
    requests = logging.getLogger("phasesplit.requests")
    if not requests.handlers:
        lines: Queue[logging.LogRecord] = Queue(_MAX_QUEUED_LINES)
        QueueListener(lines, logging.StreamHandler(sys.stderr)).start()
        requests.addHandler(_DroppingHandler(lines))
        requests.setLevel(logging.INFO)
        requests.propagate = False
    # Ray would merge lines that differ only in their numbers.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    # Hide transformers' warnings about optional libraries that serving does not use.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Ray repeats "cannot be scheduled" events several times a second. `serve` reports it once.
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
