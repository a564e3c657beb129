"""`python -m tests.simulator FIRST [COUNT [POLICY]]` runs these seeds. A failure replays."""

import logging
import sys
from collections import Counter

from tests.simulator.layer_groups import LayerGroupWorld
from tests.simulator.world import World

FIRST_LAYER_GROUP_SEED = 1_000_000
"""From this seed on, the model has sliding windows or recurrent layers."""


def run_seeds(seeds, policy=None):
    seen = Counter()
    for seed in seeds:
        try:
            world = LayerGroupWorld if seed >= FIRST_LAYER_GROUP_SEED else World
            seen += world(seed, policy).run()
        except Exception as error:
            error.add_note(f"To replay it: python -m tests.simulator {seed} 1 {policy or ''}")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], "1"][:2])
    logging.disable(logging.WARNING if count > 1 else logging.NOTSET)
    print(f"{count} seeds passed: {dict(run_seeds(range(first, first + count), *sys.argv[3:]))}")
