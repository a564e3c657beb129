"""The order of prefills, both in the router's queue and on a worker.

A tenant is an API key. Between tenants, the one that has been served the fewest tokens goes next.
Within a tenant, short prompts overtake long ones, up to a bound.
"""

from collections.abc import Collection, Hashable

MAX_OVERTAKE_RATIO = 32
"""Later prompts may overtake a waiting one until their tokens add up to this multiple of its own.
"""


def priority(virtual_time: float, tokens: int) -> float:
    """A prompt's sort key within its tenant. Lower goes first.

    `virtual_time` is the number of prompt tokens that the tenant had submitted before this prompt,
    divided by the number of workers.
    """
    return virtual_time + MAX_OVERTAKE_RATIO * tokens


class TenantShares:
    """Counts the tokens served to each tenant that has work waiting."""

    def __init__(self) -> None:
        self.served_tokens: dict[Hashable, int] = {}

    def set_waiting(self, tenants: Collection[Hashable]) -> None:
        """Set which tenants are waiting.

        A new one starts level with the least served, so that being idle earns no credit.
        """
        served = {each: self.served_tokens[each] for each in tenants if each in self.served_tokens}
        self.served_tokens = dict.fromkeys(tenants, min(served.values(), default=0)) | served

    def charge(self, tenant: Hashable, tokens: int) -> None:
        if tenant in self.served_tokens:
            self.served_tokens[tenant] += tokens
