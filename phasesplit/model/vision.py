"""The vision encoder, which turns an image into embeddings. It is loaded on first use.

It uses transformers' modules, except that on a CPU our own kernels run the tower's layers.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from phasesplit.core.activations import Activation
from phasesplit.core.errors import PhasesplitError
from phasesplit.kernels.interface import Kernels
from phasesplit.model.image_files import open_image
from phasesplit.model.siglip import SiglipLayers
from phasesplit.model.vision_config import VisionConfig
from phasesplit.model.weights import Weights, canonical_name

EMBEDDING_CACHE_BYTES = 64 << 20
"""The size of a worker's cache of recent tiles' embeddings."""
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
        cpu_kernels_dtype: torch.dtype | None = None,
    ) -> None:
        """If `cpu_kernels_dtype` is set, the tower runs on the CPU kernels, in that dtype."""
        weights_bytes = config.parameters * (cpu_kernels_dtype or dtype).itemsize
        self.needed_bytes = weights_bytes + _WORKING_BYTES + EMBEDDING_CACHE_BYTES
        self._kernels: Kernels[Any, Any, Any] | None = None
        if cpu_kernels_dtype:
            from phasesplit.kernels.cpu.backend import CpuKernels  # Only this path needs numba.

            # A separate instance has its own thread pool, so that steps never wait for an image.
            self._kernels = CpuKernels(cpu_kernels_dtype)
        self._folder, self._kind, self._weights = folder, config.kind, weights
        self._device, self._dtype = device, dtype
        projector = _PROJECTORS[config.kind]
        weights.add_to_digest(("embeddings.", "encoder.", "post_layernorm.", f"{projector}."))

    def preprocess(self, file: bytes, tiles: int) -> torch.Tensor:
        """Resize and split an image into [tiles, channels, height, width]."""
        options = {"do_pan_and_scan": False} if self._kind == "gemma3" else {}
        processed = self._processor([open_image(file)], return_tensors="pt", **options)
        pixels: torch.Tensor = processed["pixel_values"].flatten(0, -4)
        if len(pixels) != tiles:
            raise PhasesplitError(f"Got {len(pixels)} tiles, but the router expected {tiles}.")
        return pixels

    @torch.inference_mode()
    def embed(self, tile: torch.Tensor, count_threads: Callable[[], int]) -> torch.Tensor:
        """Return one tile's embeddings. Not thread-safe. The first call loads the encoder."""
        self._count_threads = count_threads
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
        # Cast afterwards. Passing `dtype=` would change torch's default dtype in every thread.
        config.vision_config.dtype = None
        layers = None
        if self._kernels and config.vision_config.hidden_act in list(Activation):
            layers = SiglipLayers(
                config.vision_config, self._weights, self._kernels, lambda: self._count_threads()
            )
            config.vision_config.num_hidden_layers = 0
        tower = AutoModel.from_config(config.vision_config)
        # With no layers of its own, the tower runs ours in place of its final norm.
        if layers is not None:
            # Some releases of transformers nest the tower one level deeper.
            getattr(tower, "vision_model", tower).post_layernorm = layers
        modules = torch.nn.ModuleDict({"vision_tower": tower, _PROJECTORS[self._kind]: projector})
        for name, parameter in modules.requires_grad_(False).named_parameters():
            parameter.copy_(self._weights.read(canonical_name(name), *parameter.shape))
        return modules.to(self._device, self._dtype).eval()
