"""Reads a model's tensors one at a time, so that loading never holds two copies of the model."""

import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from phasesplit.core.errors import StartupError
from phasesplit.core.sharding import Shard
from phasesplit.kernels.quantized_weight import Weight

# Families, and releases of transformers, give the same tensors different names. Each pattern is
# replaced in turn.
_RENAMES = {
    r"^((model|language_model|text_model|vision_tower|vision_model)\.)*": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.(gate|router\.layer)\.": ".mlp.router.",
    r"\.mlp\.input_linear(\.weight\b)?": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear(\.weight\b)?": ".mlp.experts.down_proj",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
_LAYER = re.compile(r"layers\.(\d+)\.")
_READ_AHEAD_THREADS = 4


def canonical_name(name: str) -> str:
    """The name that the decoder reads: `model.layers.0.block_sparse_moe` is `layers.0.mlp`."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_unquantized(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def wrong_shape(name: str, found: Sequence[int], *expected: tuple[int, ...]) -> StartupError:
    return StartupError(
        f"{name} has the shape {tuple(found)}, but config.json implies "
        f"{' or '.join(map(str, expected))}. Check that the two come from the same model."
    )


def wrong_dtype(name: str, found: torch.Tensor, expected: torch.dtype | str) -> StartupError:
    stored, wanted = (str(each).removeprefix("torch.") for each in (found.dtype, expected))
    return StartupError(
        f"{name} is stored as {stored}, but must be {wanted}. "
        "Check that config.json's quantization_config describes these weights."
    )


class Weights(Protocol):
    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored."""

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Return the tensor with this `canonical_name`, which must have this shape.

        It may be mapped from its file, so that only the parts that are used are read. A quantized
        tensor is returned dequantized.
        """

    def read_matrix(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        """Like `read`, for [outputs, inputs] or [experts, outputs, inputs], which may be quantized.

        If `transposed`, an unquantized checkpoint stores it with the last two dimensions swapped.
        """
        if transposed:
            return self.read(name, *shape[:-2], shape[-1], shape[-2]).mT
        return self.read(name, *shape)

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        """Include the tensors with these prefixes in the digest, even if they are never read."""

    def digest(self) -> int:
        """Return this rank's term of a checksum of every tensor read so far.

        The ranks' terms add up to the same number at any degree. Workers must agree on it.
        """


class FileWeights(Weights):
    """Weights from safetensors files. For the digest, each tensor is hashed by one rank."""

    def __init__(self, files: list[Path], shard: Shard | None = None) -> None:
        self._shard = shard or Shard()
        self._hashes: dict[str, int] = {}
        self._locations: dict[str, tuple[Path, str]] = {}
        self._threads = ThreadPoolExecutor(_READ_AHEAD_THREADS, "weights")
        self._hashes_ahead: dict[str, Future[int]] = {}
        self._unread_layers: dict[str, list[str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
                    self._add_tensors({canonical_name(name): (file, name) for name in names})
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{file} is truncated or damaged ({error}). "
                    f"Delete {file.resolve()} and download it again."
                ) from None

    def _add_tensors(self, locations: dict[str, tuple[Path, str]]) -> None:
        """`locations` has each tensor's file and its name there."""
        self._locations |= locations
        for name in locations:
            if (layer := _LAYER.match(name)) and self._hashes_here(name):
                self._unread_layers.setdefault(layer[0], []).append(name)

    def has(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.read_stored(name)
        if not is_unquantized(tensor):
            raise wrong_dtype(name, tensor, "bfloat16, float16 or float32")
        if tensor.shape != shape:
            raise wrong_shape(name, tensor.shape, shape)
        return tensor

    def read_stored(self, name: str) -> torch.Tensor:
        """Return a tensor of any dtype and shape, and add it to the digest."""
        if name not in self._locations:
            module = name.removesuffix(".weight")
            is_packed = self.has(f"{module}.qweight") or self.has(f"{module}.weight_packed")
            advice = "It is quantized, but config.json has no quantization_config that says how."
            advice = advice if is_packed else "Check that they match config.json."
            raise StartupError(f"The weights lack {name}. {advice}")
        self._read_ahead(name)
        if name not in self._hashes and self._hashes_here(name):
            ahead = self._hashes_ahead.pop(name, None)
            self._hashes[name] = ahead.result() if ahead else self._hash(name)
        return self._map(name)

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        for prefix in prefixes:
            if not (names := sorted(name for name in self._locations if name.startswith(prefix))):
                raise StartupError(
                    f"The weights lack {prefix}*. Check that they match config.json."
                )
            if self._shard.rank == 0:  # So the sum is the same whether or not the others call this.
                self._hashes |= {name: self._hash(name) for name in names}

    def digest(self) -> int:
        return sum(self._hashes.values())

    def _read_ahead(self, name: str) -> None:
        """Hash the next layer's tensors on other threads, which brings them into the page cache."""
        if layer := _LAYER.match(name):
            for each in self._unread_layers.pop(f"layers.{int(layer[1]) + 1}.", ()):
                self._hashes_ahead[each] = self._threads.submit(self._hash, each)

    def _hashes_here(self, name: str) -> bool:
        return xxhash.xxh32_intdigest(name.encode()) % self._shard.degree == self._shard.rank

    def _hash(self, name: str) -> int:
        tensor_hash = xxhash.xxh3_64(name.encode())
        data = self._map(name).reshape(-1).view(torch.uint8)
        tensor_hash.update(data.numpy().data)  # Releases the GIL.
        return tensor_hash.intdigest()

    def _map(self, name: str) -> torch.Tensor:
        file, stored_name = self._locations[name]
        # Reopen the file for each tensor, because mapped pages stay resident until it is closed.
        with safe_open(file, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(stored_name)
        return tensor


class DummyWeights(Weights):
    """Random weights that are the same in every worker on the same kind of device."""

    def __init__(self, device: torch.device, shard: Shard | None = None) -> None:
        self._device = device
        self._is_first_rank = not (shard and shard.rank)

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

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self._device.type.encode()) if self._is_first_rank else 0
