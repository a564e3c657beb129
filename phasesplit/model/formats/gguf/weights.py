"""Reads a GGUF file's tensors, and undoes the changes of layout that llama.cpp makes."""

import re
from pathlib import Path

import numpy as np
import torch

from phasesplit.core.sharding import Shard
from phasesplit.kernels.quantized_weight import Weight, concat_rows, dequantize, select_rows
from phasesplit.model.formats.gguf.architectures import architecture_of, tensor_names
from phasesplit.model.formats.gguf.blocks import unpack
from phasesplit.model.formats.gguf.header import damaged, read_header
from phasesplit.model.weights import FileWeights

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROTATED = re.compile(r"\.[qk]_proj\.")
_GATE_UP = "gate_up_proj"


class GgufWeights(FileWeights):
    """The digest covers the tensors' bytes as they are stored."""

    def __init__(self, file: Path, head_size: int, shard: Shard | None = None) -> None:
        header = read_header(file)
        self._file, self._tensors, self._head_size = file, header.tensors, head_size
        self._architecture, self._names = architecture_of(header), tensor_names(header)
        super().__init__([], shard)
        self._add_tensors({name: (file, stored) for name, stored in self._names.items()})

    def has(self, name: str) -> bool:
        return name.replace(_GATE_UP, "gate_proj") in self._names

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name.endswith(f"{_GATE_UP}_bias"):
            gate, up = (self.read(half, shape[0], shape[1] // 2) for half in _halves(name))
            dim = 2 if self._architecture.interleaved_experts else 1
            return torch.stack([gate, up], dim).flatten(1)
        tensor = dequantize(self.read_matrix(name, *shape))
        if name.endswith("norm.weight"):
            return tensor.float() - self._architecture.norm_offset  # The decoder adds it again.
        return tensor

    def read_matrix(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        """GGUF always stores the inputs last, so `transposed` has no effect."""
        if not name.endswith(_GATE_UP):
            return self._read_stored(name, shape)
        experts, outputs, inputs = shape
        half_shape = (experts, outputs // 2, inputs)
        weight = concat_rows([self._read_stored(half, half_shape) for half in _halves(name)])
        if self._architecture.interleaved_experts:
            return select_rows(weight, torch.arange(outputs).view(2, -1).T.flatten())
        return weight

    def _read_stored(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self._names:
            raise damaged(self._file, f"it lacks the tensor for {name}")
        info = self._tensors[stored := self._names[name]]
        if info.shape != shape:
            cause = f"{stored} has the shape {info.shape}, but the metadata implies {shape}"
            raise damaged(self._file, cause)
        data = self.read_stored(name)
        if self._architecture.adjacent_rope_pairs and _ROTATED.search(name):
            # Blocks never span rows, so rows can be reordered while they are still packed.
            rows = torch.arange(len(data)).view(-1, self._head_size // 2, 2).mT.flatten()
            data = data[rows]
        if info.type in _FLOAT_DTYPES:
            return data
        weight = unpack(data, info.type)
        # GGUF has no checksum, but random bytes soon give a scale that is infinite or NaN.
        if not all(
            each.isfinite().all() for each in (weight.scales, weight.offsets) if each is not None
        ):
            raise damaged(self._file, f"{stored} has a scale that is not a finite number")
        return weight

    def _map(self, name: str) -> torch.Tensor:
        """Map only this tensor, so that its pages are released with it."""
        info = self._tensors[self._names[name]]
        data = np.memmap(self._file, np.uint8, "c", info.offset_bytes, info.size_bytes)
        dtype = _FLOAT_DTYPES.get(info.type, torch.uint8)
        return torch.from_numpy(data).view(dtype).view(*info.shape[:-1], -1)


def _halves(name: str) -> tuple[str, str]:
    """The file stores the experts' gate and up projections apart."""
    return name.replace(_GATE_UP, "gate_proj"), name.replace(_GATE_UP, "up_proj")
