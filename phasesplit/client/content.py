"""Converts the parts of a chat message, text and images, to their protobuf form."""

import base64
import os
import reprlib
from pathlib import Path
from typing import Any

from phasesplit.core.errors import InvalidRequest
from phasesplit.rpc.channels import MAX_REQUEST_BYTES
from phasesplit.v1.inference_pb2 import ContentPart


def build_part(part: Any) -> ContentPart:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return ContentPart(text=text)
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return ContentPart(image=read_data_url(url))
        case {"type": "image", "image": image}:
            return ContentPart(image=_read_image(image))
        case bytes() | bytearray() | os.PathLike():
            return ContentPart(image=_read_image(part))
    raise InvalidRequest(
        f"A part of a message is {reprlib.repr(part)}. "
        "It must be text, or an image as bytes or a Path."
    )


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


def _read_image(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    try:
        with Path(image).expanduser().open("rb") as file:
            data = file.read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {str(image)[:300]}: {error.strerror}.") from None
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"{image} is larger than the limit of {MAX_REQUEST_BYTES} bytes.")
    return data
