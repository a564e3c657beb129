"""Where a prompt's images lie among its tokens."""

from typing import NamedTuple


class Tile(NamedTuple):
    """One input of the vision encoder, which becomes one run of tokens."""

    digest: bytes
    """The SHA-256 of the image's file."""
    number: int
    """Among that image's tiles."""
    span: range
    bidirectional: bool
    """Its tokens also attend to its later ones, so they must be computed in one step."""
