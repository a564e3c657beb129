"""Who goes next, in the router's queue and among a worker's prompts.

Between tenants, it is the one that has been served the fewest tokens. Within a tenant, short
prompts pass long ones, but only so many.
"""

from collections.abc import Collection, Hashable

MAX_OVERTAKE_RATIO = 32
"""Later prompts may pass a waiting one until they add up to this many times what it has left."""


def priority(virtual_time: float, tokens: int) -> float:
    """`virtual_time` is how many tokens its tenant had asked for before it, for each worker."""
    return virtual_time + MAX_OVERTAKE_RATIO * tokens


class TenantShares:
    def __init__(self) -> None:
        self.served_tokens: dict[Hashable, int] = {}

    def set_waiting(self, tenants: Collection[Hashable]) -> None:
        """A newcomer starts level with the next in line, so that being away earns nothing."""
        served = {each: self.served_tokens[each] for each in tenants if each in self.served_tokens}
        self.served_tokens = dict.fromkeys(tenants, min(served.values(), default=0)) | served

    def charge(self, tenant: Hashable, tokens: int) -> None:
        if tenant in self.served_tokens:
            self.served_tokens[tenant] += tokens
