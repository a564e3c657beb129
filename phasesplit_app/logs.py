"""Logging set-up, shared by the command and by every Ray actor."""

import contextlib
import logging
import os
import sys
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

_MAX_QUEUED_LINES = 10_000


class _DroppingHandler(QueueHandler):
    """Drops lines when the queue is full, so that a blocked stderr never stalls a request."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Full):
            super().enqueue(record)


def configure_logging() -> None:
    """Log to stderr. The request log is written by a background thread, with no prefix."""
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for name in ("phasesplit.client", "router"):
        logging.getLogger(name).setLevel(logging.INFO)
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
