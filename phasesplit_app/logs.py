"""One log format for every process."""

import logging
import os
import sys


def configure_logging() -> None:
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    # Advice about libraries that serving does not use.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
