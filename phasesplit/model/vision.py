"""Turns an image into embeddings, with transformers' own modules, loaded on first need."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from phasesplit.core.errors import PhasesplitError
from phasesplit.model.pictures import open_picture
from phasesplit.model.vision_config import VisionConfig
from phasesplit.model.weights import Weights, bare_name

MAX_TILES_AT_ONCE = 8
KEPT_BYTES = 64 << 20
"""Of recent tiles' embeddings."""
_WORKING_BYTES = 512 << 20
_PROJECTORS = {"gemma3": "multi_modal_projector", "idefics3": "connector"}


class VisionEncoder:
    def __init__(
        self,
        folder: Path,
        config: VisionConfig,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.needed_bytes = config.parameters * dtype.itemsize + _WORKING_BYTES + KEPT_BYTES
        self._folder, self._kind, self._weights = folder, config.kind, weights
        self._device, self._dtype = device, dtype
        weights.skim(("embeddings.", "encoder.", "post_layernorm.", f"{_PROJECTORS[config.kind]}."))

    def cut(self, file: bytes, tiles: int) -> torch.Tensor:
        """Return [tiles, channels, height, width]. The first call loads the encoder."""
        options = {"do_pan_and_scan": False} if self._kind == "gemma3" else {}
        made = self._processor([open_picture(file)], return_tensors="pt", **options)
        pixels: torch.Tensor = made["pixel_values"].flatten(0, -4)
        if len(pixels) != tiles:
            raise PhasesplitError(f"It has {len(pixels)} tiles, and the router counted {tiles}.")
        _ = self._modules  # Before several threads want them at once.
        return pixels

    @torch.inference_mode()
    def embed(self, tile: torch.Tensor) -> torch.Tensor:
        tower, projector = self._modules.values()
        patches = tower(pixel_values=tile[None].to(self._device, self._dtype)).last_hidden_state
        rows: torch.Tensor = projector(patches)[0]
        return rows

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)

    @cached_property
    def _modules(self) -> torch.nn.ModuleDict:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        config.vision_config.vision_use_head = False
        if self._kind == "gemma3":
            from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

            projector = Gemma3MultiModalProjector(config)
        else:
            from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

            projector = Idefics3Connector(config)
        # Not `dtype=`, which changes torch's default for every thread while it runs.
        config.vision_config.dtype = None
        tower = AutoModel.from_config(config.vision_config)
        modules = torch.nn.ModuleDict({"vision_tower": tower, _PROJECTORS[self._kind]: projector})
        for name, parameter in modules.requires_grad_(False).named_parameters():
            parameter.copy_(self._weights.read(bare_name(name), *parameter.shape))
        return modules.to(self._device, self._dtype).eval()
