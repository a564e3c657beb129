"""Names each full block of KV by all the tokens up to its end."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.images import Tile


def cache_scope_of(tenant: bytes, salt: str) -> bytes:
    """The start of a chain of keys. Requests share blocks only within one scope."""
    return sha256(sha256(tenant).digest() + salt.encode()).digest()


def hash_blocks(
    block_hash: bytes, token_ids: Sequence[int], tiles: Sequence[Tile] = (), first_block: int = 0
) -> list[bytes]:
    """Continue a chain over the full blocks of these tokens. No caller can forge a collision."""
    # All images have the same tokens, so a block where a tile begins also takes in its content.
    contents: dict[int, bytes] = {}
    for tile in tiles:
        block, offset = divmod(tile.span.start, BLOCK_TOKENS)
        contents[block] = contents.get(block, b"") + bytes([offset]) + tile.digest
    words, block_hashes = array("I", token_ids), []
    for block, end in enumerate(range(BLOCK_TOKENS, len(words) + 1, BLOCK_TOKENS), first_block):
        own = words[end - BLOCK_TOKENS : end].tobytes()
        block_hash = sha256(block_hash + own + contents.get(block, b"")).digest()
        block_hashes.append(block_hash)
    return block_hashes


def short_hash(block_hash: bytes) -> int:
    """A short form for the router, where a collision could only cost a better route."""
    return int.from_bytes(block_hash[:7])


def short_block_hashes(
    scope: bytes, token_ids: Sequence[int], tiles: Sequence[Tile] = ()
) -> list[int]:
    return list(map(short_hash, hash_blocks(scope, token_ids, tiles))) if scope else []
