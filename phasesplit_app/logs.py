"""One log format for every process."""

import logging
import os
import sys


def configure_logging() -> None:
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    # Advice about libraries that serving does not use.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Ray repeats these several times a second, and `serve` says the same thing once.
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
