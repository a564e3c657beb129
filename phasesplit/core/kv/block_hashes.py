"""Block hashes for the prefix cache. Each full block's hash covers all tokens up to its end."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from phasesplit.core.images import Tile
from phasesplit.core.kv.blocks import BLOCK_TOKENS

_HASH_BYTES = sha256().digest_size


def cache_scope_of(tenant: bytes, salt: str) -> bytes:
    """The root of a chain of block hashes. Only requests with the same scope share blocks."""
    return sha256(sha256(tenant).digest() + salt.encode()).digest()


def hash_blocks(
    block_hash: bytes, token_ids: Sequence[int], tiles: Sequence[Tile] = (), first_block: int = 0
) -> list[bytes]:
    """Hash each full block of `token_ids`, continuing the chain from `block_hash`.

    SHA-256 is used so that no caller can forge a collision and read another's KV.
    """
    # Every image has the same placeholder tokens, so the hash of the block in which a tile
    # starts also covers the image's digest.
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


def group_hash(block_hash: bytes, group: int) -> bytes:
    """The key under which one layer group's block is cached."""
    return block_hash + group.to_bytes(2) if group else block_hash


def short_hash(block_hash: bytes) -> int:
    """The first 7 bytes, for the router. A collision there can only cause a worse placement.

    The short hash of a `group_hash` is that of its block, XOR the group.
    """
    return int.from_bytes(block_hash[:7]) ^ int.from_bytes(block_hash[_HASH_BYTES:])


def short_block_hashes(
    scope: bytes, token_ids: Sequence[int], tiles: Sequence[Tile] = ()
) -> list[int]:
    return list(map(short_hash, hash_blocks(scope, token_ids, tiles))) if scope else []
