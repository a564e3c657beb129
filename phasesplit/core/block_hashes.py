"""Names each full block of KV by all the tokens up to its end."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.images import Tile


def scope_of(tenant: bytes, salt: str) -> bytes:
    """The start of a chain of keys. Requests share blocks only within one scope."""
    return sha256(sha256(tenant).digest() + salt.encode()).digest()


def keys_after(
    key: bytes, token_ids: Sequence[int], tiles: Sequence[Tile] = (), first_block: int = 0
) -> list[bytes]:
    """Continue a chain over the full blocks of these tokens. No caller can forge a collision."""
    # All images have the same tokens, so a block where a tile begins also takes in its content.
    contents: dict[int, bytes] = {}
    for tile in tiles:
        block, offset = divmod(tile.span.start, BLOCK_TOKENS)
        contents[block] = contents.get(block, b"") + bytes([offset]) + tile.digest
    words, keys = array("I", token_ids), []
    for block, end in enumerate(range(BLOCK_TOKENS, len(words) + 1, BLOCK_TOKENS), first_block):
        own = words[end - BLOCK_TOKENS : end].tobytes()
        key = sha256(key + own + contents.get(block, b"")).digest()
        keys.append(key)
    return keys


def tag_of(key: bytes) -> int:
    """A short form for the router, where a collision could only cost a better route."""
    return int.from_bytes(key[:7])


def tags_of(scope: bytes, token_ids: Sequence[int], tiles: Sequence[Tile] = ()) -> list[int]:
    return list(map(tag_of, keys_after(scope, token_ids, tiles))) if scope else []
