"""Converts the parts of a chat message, text and images, to their protobuf form."""

import os
import reprlib
from pathlib import Path
from typing import Any

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.images import read_data_url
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
