"""`python -m tests.simulator FIRST [COUNT]` runs these seeds. A failure replays from its own."""

import logging
import sys
from collections import Counter

from tests.simulator.world import World


def run_seeds(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed).run()
        except Exception as error:
            error.add_note(f"To replay it: python -m tests.simulator {seed}")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], "1"][:2])
    logging.disable(logging.WARNING if count > 1 else logging.NOTSET)
    print(f"{count} seeds passed: {dict(run_seeds(range(first, first + count)))}")
