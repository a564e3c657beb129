"""The vision encoder's config, which is needed before the encoder itself is loaded."""

from dataclasses import dataclass
from typing import Literal

from phasesplit.model.hf_config import HfConfig


@dataclass(frozen=True)
class VisionConfig:
    """An image is split into square tiles. Each tile takes `tile_tokens` tokens of the prompt."""

    kind: Literal["gemma3", "idefics3"]
    token_id: int
    """The placeholder token whose embeddings are replaced by the image's."""
    tile_tokens: int
    frame_ids: tuple[int, ...]
    """The begin-of-image and end-of-image tokens, if the config names them."""
    bidirectional: bool
    """In the decoder, a tile's tokens attend to the whole tile, and not only causally."""
    parameters: int
    """The encoder's approximate parameter count, for reserving memory."""


def read_vision(raw: HfConfig) -> VisionConfig | None:
    if raw["model_type"] not in ("gemma3", "idefics3"):
        return None
    tower = raw["vision_config"]
    width, inner = tower.get("hidden_size", 1152), tower.get("intermediate_size", 3072)
    parameters = int(tower.get("num_hidden_layers", 12) * width * (4 * width + 2 * inner))
    if raw["model_type"] == "gemma3":
        frame_ids = (int(raw["boi_token_index"]), int(raw["eoi_token_index"]))
        token_id, tokens = int(raw["image_token_index"]), int(raw["mm_tokens_per_image"])
        return VisionConfig("gemma3", token_id, tokens, frame_ids, True, parameters)
    side = tower.get("image_size", 224) // tower.get("patch_size", 32) // raw["scale_factor"]
    return VisionConfig("idefics3", int(raw["image_token_id"]), int(side**2), (), False, parameters)
