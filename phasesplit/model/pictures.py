"""Opens a caller's image, the same way on the router and on a worker."""

import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

from phasesplit.core.errors import InvalidRequest, first_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000

# Our own limit is lower, and refuses before anything is decoded.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_picture(file: bytes, name: str = "The image") -> Image.Image:
    """Return its first frame, upright and in RGB, with white behind what is transparent."""
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InvalidRequest(
                f"{name} has {image.width} x {image.height} pixels. The limit is {MAX_PIXELS:,}."
            )
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # Converting would turn all but the darkest greys white.
            image = image.point(lambda level: level / 256)
        if not image.has_transparency_data:
            return image.convert("RGB")
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{name} has over twice the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise InvalidRequest(f"{name} is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise InvalidRequest(f"{name} is damaged: {first_line(error)}") from None
