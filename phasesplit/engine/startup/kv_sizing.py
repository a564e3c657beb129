"""Chooses the size of a worker's KV pool."""

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.errors import StartupError
from phasesplit.core.machine import format_bytes

# The host's memory is shared with everything else on the machine.
_HOST_POOL_SHARE = 0.5


def host_pool_bytes(free_bytes: int, pool_sizes_bytes: list[int]) -> int:
    """A CPU worker's default pool: an equal share, among starting workers, of half the memory that
    no pool has claimed."""
    unclaimed_bytes = max(0, free_bytes - sum(pool_sizes_bytes))
    return int(unclaimed_bytes * _HOST_POOL_SHARE / max(1, pool_sizes_bytes.count(0)))


def pool_blocks(
    requested_tokens: int | None,
    default_bytes: int,
    free_bytes: int,
    block_bytes: int,
    device: object,
) -> int:
    blocks = (
        blocks_for(requested_tokens) if requested_tokens else max(1, default_bytes // block_bytes)
    )
    if blocks * block_bytes > free_bytes:
        advice = "Use a smaller model, or fewer workers there"
        if fitting_tokens := free_bytes // block_bytes * BLOCK_TOKENS:
            advice = f"Set --kv-cache-tokens below {fitting_tokens:,}"
        raise StartupError(
            f"Too little memory on {device}: a KV pool of {blocks * BLOCK_TOKENS:,} tokens takes "
            f"{format_bytes(blocks * block_bytes)}, and {format_bytes(free_bytes)} is left for "
            f"this worker. {advice}."
        )
    return blocks
