"""Image tiles, and decoding an image from a data URL."""

import base64
import reprlib
from typing import NamedTuple

from phasesplit.core.errors import InvalidRequest


class Tile(NamedTuple):
    """One input of the vision encoder. Its embeddings replace one run of the prompt's tokens."""

    digest: bytes
    """The SHA-256 of the image's file."""
    number: int
    """The tile's index within its image."""
    span: range
    """The positions that it takes in the prompt."""
    bidirectional: bool
    """Its tokens attend to each other in both directions, so one step must compute them all."""


def read_data_url(url: str) -> bytes:
    head, _, payload = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise InvalidRequest(
            f"The image's URL is {reprlib.repr(url)}. No URL is fetched, so it must hold the "
            "image itself, as in data:image/png;base64,..."
        )
    try:
        # Line breaks are skipped, and spare padding is harmless.
        return base64.urlsafe_b64decode(payload + "==")
    except ValueError:
        raise InvalidRequest("The image's data URL is not valid base64.") from None
