"""Prefix caching: a sequence reuses cached blocks, and adds its own full blocks to the cache."""

from array import array

from phasesplit.core.block_hashes import hash_blocks
from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.engine.scheduling.block_pool import BlockPool
from phasesplit.engine.scheduling.sequence import Sequence


def match_prefix(pool: BlockPool, sequence: Sequence) -> None:
    """Use cached blocks for the sequence's next tokens, and free any blocks that they replace."""
    if sequence.can_match_prefix:
        start = sequence.num_hashed_blocks
        wanted = range(start, sequence.max_cached_blocks)
        found = pool.acquire_cached(sequence.block_hashes[index] for index in wanted)
        end = start + len(found)
        while not sequence.awaiting_kv and (tile := sequence.tile_cut_at(end * BLOCK_TOKENS)):
            end = tile.span.start // BLOCK_TOKENS
        pool.release(found[end - start :])
        found, sequence.num_hashed_blocks = found[: end - start], end
        pool.release(sequence.blocks[start:end])
        sequence.blocks[start:end] = array("i", found)
        sequence.cached_tokens += len(found) * BLOCK_TOKENS
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = end * BLOCK_TOKENS


def inherit_blocks(pool: BlockPool, sequence: Sequence, donor: Sequence) -> None:
    """Share the full blocks of a sequence with the same tokens, whether or not they are cached."""
    # The last token must be computed to get logits.
    end = min(donor.num_computed_tokens, sequence.num_prefill_tokens - 1) // BLOCK_TOKENS
    while tile := sequence.tile_cut_at(end * BLOCK_TOKENS):
        end = tile.span.start // BLOCK_TOKENS
    sequence.blocks = donor.blocks[:end]
    pool.share(sequence.blocks)
    sequence.num_hashed_blocks = min(end, donor.num_hashed_blocks)
    sequence.num_scheduled_tokens = sequence.num_computed_tokens = end * BLOCK_TOKENS


def cache_full_blocks(pool: BlockPool, sequence: Sequence) -> None:
    """Add the sequence's newly completed blocks to the cache."""
    job, block_hashes = sequence.job, sequence.block_hashes
    # An ended sequence drops the tokens of its last steps, so it may have more KV than tokens.
    end = min(sequence.num_computed_tokens, len(sequence.token_ids)) // BLOCK_TOKENS
    if job.cache_scope and end > sequence.num_hashed_blocks:
        unhashed_ids = sequence.token_ids[len(block_hashes) * BLOCK_TOKENS : end * BLOCK_TOKENS]
        parent = block_hashes[-1] if block_hashes else job.cache_scope
        block_hashes += hash_blocks(parent, unhashed_ids, job.tiles, len(block_hashes))
        for index in range(sequence.num_hashed_blocks, end):
            pool.cache_block(sequence.blocks[index], block_hashes[index], job.is_redundant_copy)
        sequence.num_hashed_blocks = end
