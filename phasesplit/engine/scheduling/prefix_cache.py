"""Lets a sequence use the blocks that others have computed, and offers them its own."""

from array import array

from phasesplit.core.block_hashes import keys_after
from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.engine.scheduling.block_pool import BlockPool
from phasesplit.engine.scheduling.sequence import Sequence


def adopt(pool: BlockPool, sequence: Sequence) -> None:
    """Skip the blocks that are in the cache, and give back any that were reserved for them."""
    if sequence.can_adopt:
        start = sequence.settled_blocks
        found = pool.share(map(sequence.keys.__getitem__, range(start, sequence.adoptable_blocks)))
        end = start + len(found)
        while not sequence.awaiting_kv and (tile := sequence.tile_cut_at(end * BLOCK_TOKENS)):
            end = tile.span.start // BLOCK_TOKENS
        pool.release(found[end - start :])
        found, sequence.settled_blocks = found[: end - start], end
        pool.release(sequence.blocks[start:end])
        sequence.blocks[start:end] = array("i", found)
        sequence.cached_tokens += len(found) * BLOCK_TOKENS
        sequence.computed_tokens = sequence.stored_tokens = end * BLOCK_TOKENS


def publish(pool: BlockPool, sequence: Sequence) -> None:
    """Offer the blocks that are full in every layer."""
    job, keys = sequence.job, sequence.keys
    # A sequence that has ended no longer learns the tokens of its steps in flight.
    end = min(sequence.stored_tokens, len(sequence.token_ids)) // BLOCK_TOKENS
    if job.cache_scope and end > sequence.settled_blocks:
        unnamed_ids = sequence.token_ids[len(keys) * BLOCK_TOKENS : end * BLOCK_TOKENS]
        keys += keys_after(keys[-1] if keys else job.cache_scope, unnamed_ids, job.tiles, len(keys))
        for index in range(sequence.settled_blocks, end):
            pool.publish(sequence.blocks[index], keys[index], job.is_spare_copy)
        sequence.settled_blocks = end
