"""Hands out a model's tensors one at a time, so that loading never holds two copies of it."""

from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from phasesplit.core.errors import StartupError


class Weights(Protocol):
    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def digest(self) -> str:
        """Identify every tensor read so far."""


class FileWeights:
    def __init__(self, files: list[Path]) -> None:
        self._hash = xxhash.xxh3_64()
        self._file_of: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._file_of.update(dict.fromkeys(tensors.keys(), file))
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{file} is truncated or damaged ({error}). "
                    f"Delete {file.resolve()} and download it again."
                ) from None

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._file_of:
            raise StartupError(f"The weights lack {name}. Check that they match config.json.")
        # Opened anew each time: pages read through a mapping stay resident until it closes.
        with safe_open(self._file_of[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}. "
                "Check that the two come from the same model."
            )
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def digest(self) -> str:
        return self._hash.hexdigest()


class DummyWeights:
    """Random weights that are the same in every worker on the same kind of device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        # This bound keeps the variance of activations steady from layer to layer.
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=generator)

    def digest(self) -> str:
        return f"dummy on {self._device.type}"
