"""Chooses the size of a worker's KV pool."""

from typing import NamedTuple

from phasesplit.core.errors import StartupError
from phasesplit.core.host.machine import format_bytes
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit.engine.scheduling.state_manager import SLOTS_PER_SEQUENCE

# The host's memory is shared with everything else on the machine.
_HOST_POOL_SHARE = 0.5
_STATE_SHARE = 0.5
"""The most of the default pool that goes to recurrent states."""


class PoolSize(NamedTuple):
    blocks: int
    max_sequences: int
    size_bytes: int


def host_pool_bytes(free_bytes: int, pool_sizes_bytes: list[int]) -> int:
    """A CPU worker's default pool: an equal share, among starting workers, of half the memory that
    no pool has claimed."""
    unclaimed_bytes = max(0, free_bytes - sum(pool_sizes_bytes))
    return int(unclaimed_bytes * _HOST_POOL_SHARE / max(1, pool_sizes_bytes.count(0)))


def size_pool(
    layout: KvLayout,
    requested_tokens: int | None,
    max_model_len: int,
    default_bytes: int,
    free_bytes: int,
    device: object,
) -> PoolSize:
    """`requested_tokens` counts tokens with KV in every layer. Past a window, more of them fit."""
    max_sequences, sequence_bytes = MAX_SEQUENCES, SLOTS_PER_SEQUENCE * layout.state_bytes
    if sequence_bytes:
        max_sequences = min(
            max(1, int(default_bytes * _STATE_SHARE / sequence_bytes)), MAX_SEQUENCES
        )
    state_bytes, groups = max_sequences * sequence_bytes, layout.rules().num_groups
    row_bytes = groups * layout.block_bytes  # 16 tokens in every layer.
    fitting_rows = max(1, (default_bytes - state_bytes) // row_bytes)
    rows = min(fitting_rows, max_sequences * blocks_for(max_model_len))
    rows = blocks_for(requested_tokens) if requested_tokens else rows
    if (size_bytes := rows * row_bytes + state_bytes) > free_bytes:
        advice = "Use a smaller model, or fewer workers there"
        if (fitting_tokens := (free_bytes - state_bytes) // row_bytes * BLOCK_TOKENS) > 0:
            advice = f"Set --kv-cache-tokens below {fitting_tokens:,}"
        raise StartupError(
            f"Too little memory on {device}: a KV pool of {rows * BLOCK_TOKENS:,} tokens takes "
            f"{format_bytes(size_bytes)}, and {format_bytes(free_bytes)} is left for "
            f"this worker. {advice}."
        )
    return PoolSize(rows * groups, max_sequences, size_bytes)
