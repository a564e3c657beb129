"""The same faults, on models with sliding windows or recurrent layers."""

import random

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import CacheRules
from tests.simulator.world import World

_RULES = [
    CacheRules((0, 20)),
    CacheRules((0, 0, 5, 33)),
    CacheRules((16,)),
    CacheRules((0,), has_state=True),
    CacheRules((0, 17), has_state=True),
]


class LayerGroupWorld(World):
    BLOCKS, STEP_TOKENS = [8, 12, 20], [5, 16, 24]

    def __init__(self, seed, policy=None):
        self.rules = random.Random(-seed - 1).choice(_RULES)
        super().__init__(seed, policy)

    def longest_request_tokens(self):
        """Longer than the pool would hold without windows, if that fits."""
        rules = self.rules._replace(max_inflight_tokens=2 * max(self.STEP_TOKENS))
        fitting_tokens = rules.max_tokens(self._smallest_blocks * rules.num_groups)
        return min(fitting_tokens, 2 * self._smallest_blocks * BLOCK_TOKENS)

    def _check_admission(self):
        """The router may keep a request waiting here, since it counts no window as shared."""
