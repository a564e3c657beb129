"""Where a prompt's images lie among its tokens."""

from hashlib import sha256
from typing import NamedTuple


def digest_of(file: bytes) -> bytes:
    return sha256(file).digest()


class Tile(NamedTuple):
    """One input of the vision encoder, which becomes one run of tokens."""

    digest: bytes
    """Of the image's file."""
    number: int
    """Among that image's tiles."""
    span: range
    two_way: bool
    """Its tokens also attend to its later ones, so they must be computed in one step."""
