"""What serving needs to know of a vision encoder before it is loaded."""

from dataclasses import dataclass
from typing import Literal

from phasesplit.model.families import HfConfig


@dataclass(frozen=True)
class VisionConfig:
    """An image becomes square tiles, and each tile a run of tokens."""

    kind: Literal["gemma3", "idefics3"]
    token_id: int
    tile_tokens: int
    frame_ids: tuple[int, ...]
    """The tokens before and after an image, if the config names them."""
    bidirectional: bool
    """A tile's tokens also attend to its later ones."""
    parameters: int
    """Roughly."""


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
