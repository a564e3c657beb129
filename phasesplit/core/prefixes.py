"""Names each full block of KV by all the tokens up to its end."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from phasesplit.core.blocks import BLOCK_TOKENS


def scope_of(tenant: bytes, salt: str) -> bytes:
    """The start of a chain of keys. Requests share blocks only within one scope."""
    return sha256(sha256(tenant).digest() + salt.encode()).digest()


def keys_after(key: bytes, token_ids: Sequence[int]) -> list[bytes]:
    """Continue a chain over the full blocks of these tokens. No caller can forge a collision."""
    words, keys = array("I", token_ids), []
    for end in range(BLOCK_TOKENS, len(words) + 1, BLOCK_TOKENS):
        key = sha256(key + words[end - BLOCK_TOKENS : end].tobytes()).digest()
        keys.append(key)
    return keys


def tag_of(key: bytes) -> int:
    """A short form for the router, where a collision could only cost a better route."""
    return int.from_bytes(key[:7])


def tags_of(scope: bytes, token_ids: Sequence[int]) -> list[int]:
    return list(map(tag_of, keys_after(scope, token_ids))) if scope else []
