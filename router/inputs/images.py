"""Expands each image into its placeholder tokens. Only the image's header is read."""

import math
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from tokenizers import Tokenizer

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.images import Tile
from phasesplit.model.image_files import stored_size, upright_size
from phasesplit.model.vision_config import VisionConfig
from router.limits import MAX_IMAGES, MAX_TOTAL_PIXELS, check_count

_IDEFICS3_EDGE = "<fake_token_around_image>"


class ImageLayout:
    def __init__(self, folder: Path, config: VisionConfig, tokenizer: Tokenizer) -> None:
        from transformers import AutoImageProcessor

        self._config = config
        self._processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        names = [tokenizer.id_to_token(each) or "" for each in (config.token_id, *config.frame_ids)]
        if not all(names):
            raise ValueError("it lacks the image tokens that config.json names")
        self._token, *self._frame = names
        self._placeholder = self._frame[0] if self._frame else self._token

    def expand(self, text: str, files: Sequence[bytes]) -> tuple[str, list[int]]:
        """Expand the chat template's image markers. Also return each image's number of tiles."""
        check_count("images", len(files), MAX_IMAGES)
        first, *rests = text.split(self._placeholder)
        if len(rests) != len(files) or any(self._token in each for each in (first, *rests)):
            names = " or ".join(dict.fromkeys((self._placeholder, self._token)))
            raise InvalidRequest(
                f"The chat template made {len(rests)} places for {len(files)} images. "
                f"Text that comes with images cannot contain {names}."
            )
        named = [(file, f"Image {number}") for number, file in enumerate(files, 1)]
        if (pixels := sum(math.prod(stored_size(*each)) for each in named)) > MAX_TOTAL_PIXELS:
            raise InvalidRequest(
                f"The images have {pixels:,} pixels in all. The limit is {MAX_TOTAL_PIXELS:,}."
            )
        texts = [self._image_text(*upright_size(*each)) for each in named]
        whole = first + "".join(image + rest for image, rest in zip(texts, rests, strict=True))
        return whole, [image.count(self._token) // self._config.tile_tokens for image in texts]

    def tiles(
        self, token_ids: Sequence[int], files: Sequence[bytes], counts: Sequence[int]
    ) -> list[Tile]:
        config, tokens = self._config, self._config.tile_tokens
        places = [index for index, token_id in enumerate(token_ids) if token_id == config.token_id]
        if len(places) != sum(counts) * tokens:
            raise InvalidRequest(f"The tokenizer does not read {self._token} as one token.")
        spans = (range(start, start + tokens) for start in places[::tokens])
        digests = (sha256(file).digest() for file in files)
        return [
            Tile(digest, number, next(spans), config.bidirectional)
            for digest, count in zip(digests, counts, strict=True)
            for number in range(count)
        ]

    def _image_text(self, width: int, height: int) -> str:
        tile = self._token * self._config.tile_tokens
        if self._config.kind == "gemma3":
            return f"\n\n{self._frame[0]}{tile}{self._frame[1]}\n\n"
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, {})
        lines = [
            "".join(f"{_IDEFICS3_EDGE}<row_{row}_col_{n}>{tile}" for n in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return f"{grid}{_IDEFICS3_EDGE}<global-img>{tile}{_IDEFICS3_EDGE}"
