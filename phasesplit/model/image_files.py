"""Decodes an image from a request. The router and the workers share this, so they agree on it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

from phasesplit.core.errors import InvalidRequest, first_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000
MAX_SIDE_PIXELS = 32_768
"""Limited separately, because resizing needs memory in proportion to the longest side."""

# Pillow's warning is redundant: our limit is lower, and is checked before decoding.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def stored_size(file: bytes, name: str) -> tuple[int, int]:
    """Return (width, height) from the file's header, without decoding. `name` is for errors."""
    with _opened(file, name) as image:
        return image.size


def upright_size(file: bytes, name: str) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation. Decodes the image, so corrupt data is caught."""
    with _opened(file, name) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image.size


def open_image(file: bytes) -> Image.Image:
    """Return the first frame in RGB, after EXIF rotation, with transparency made white."""
    with _opened(file, "The image") as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # 16-bit grey. Scale it first, as `convert` would clip it.
            image = image.point(lambda level: level / 256)
        if not image.has_transparency_data:
            return image.convert("RGB")
        white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        white.paste(image, mask=image)
        return white


@contextmanager
def _opened(file: bytes, name: str) -> Iterator[Image.Image]:
    limits = f"The limits are {MAX_PIXELS:,} in all and {MAX_SIDE_PIXELS:,} on a side."
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE_PIXELS:
            raise InvalidRequest(f"{name} has {image.width} x {image.height} pixels. {limits}")
        yield image
    except (InvalidRequest, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{name} has far too many pixels. {limits}") from None
    except UnidentifiedImageError:
        raise InvalidRequest(f"{name} is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many different types.
        raise InvalidRequest(f"{name} is damaged: {first_line(error)}") from None
