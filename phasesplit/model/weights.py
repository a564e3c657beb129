"""Reads a model's tensors one at a time, so that loading never holds two copies of the model."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from phasesplit.core.errors import StartupError

# Families, and releases of transformers, give the same tensors different names. Each pattern is
# replaced in turn.
_RENAMES = {
    r"^((model|language_model|text_model|vision_tower|vision_model)\.)*": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.(gate|router\.layer)\.": ".mlp.router.",
    r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
    r"\.w1\.weight$": ".gate_proj.weight",
    r"\.w2\.weight$": ".down_proj.weight",
    r"\.w3\.weight$": ".up_proj.weight",
}
_LAYER = re.compile(r"layers\.(\d+)\.")
_READ_AHEAD_THREADS = 4


def canonical_name(name: str) -> str:
    """The name that the decoder reads: `model.layers.0.block_sparse_moe` is `layers.0.mlp`."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class Weights(Protocol):
    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored."""

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Return the tensor with this `canonical_name`, which must have this shape."""

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        """Include the tensors with these prefixes in the digest, even if they are never read."""

    def digest(self) -> str:
        """Return a hash of every tensor read so far. Workers must agree on it."""


class FileWeights:
    """Weights from safetensors files."""

    def __init__(self, files: list[Path]) -> None:
        self._hash = xxhash.xxh3_64()
        self._locations: dict[str, tuple[Path, str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
                    self._locations |= {canonical_name(name): (file, name) for name in names}
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{file} is truncated or damaged ({error}). "
                    f"Delete {file.resolve()} and download it again."
                ) from None
        self._threads = ThreadPoolExecutor(_READ_AHEAD_THREADS, "weights")
        self._hashes_ahead: dict[str, Future[bytes]] = {}
        self._unread_layers: dict[str, list[str]] = {}
        for name in self._locations:
            if layer := _LAYER.match(name):
                self._unread_layers.setdefault(layer[0], []).append(name)

    def has(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._locations:
            raise StartupError(f"The weights lack {name}. Check that they match config.json.")
        tensor = self._load(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}. "
                "Check that the two come from the same model."
            )
        return tensor

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        for prefix in prefixes:
            if not (names := sorted(name for name in self._locations if name.startswith(prefix))):
                raise StartupError(
                    f"The weights lack {prefix}*. Check that they match config.json."
                )
            for name in names:
                self._load(name)

    def digest(self) -> str:
        return self._hash.hexdigest()

    def _load(self, name: str) -> torch.Tensor:
        self._read_ahead(name)
        if hashing := self._hashes_ahead.pop(name, None):
            self._hash.update(hashing.result())
            return self._map(name)
        self._hash.update(_hash_of(tensor := self._map(name)))
        return tensor

    def _read_ahead(self, name: str) -> None:
        """Hash the next layer's tensors on other threads, which brings them into the page cache."""
        if layer := _LAYER.match(name):
            for each in self._unread_layers.pop(f"layers.{int(layer[1]) + 1}.", ()):
                self._hashes_ahead[each] = self._threads.submit(
                    lambda n: _hash_of(self._map(n)), each
                )

    def _map(self, name: str) -> torch.Tensor:
        file, stored_name = self._locations[name]
        # Reopen the file for each tensor, because mapped pages stay resident until it is closed.
        with safe_open(file, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(stored_name)
        return tensor


def _hash_of(tensor: torch.Tensor) -> bytes:
    tensor_hash = xxhash.xxh3_64()
    tensor_hash.update(tensor.reshape(-1).view(torch.uint8).numpy().data)  # Releases the GIL.
    return tensor_hash.digest()


class DummyWeights:
    """Random weights that are the same in every worker on the same kind of device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        # This bound keeps the variance of activations steady from layer to layer.
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=generator)

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        pass

    def digest(self) -> str:
        return f"dummy on {self._device.type}"
