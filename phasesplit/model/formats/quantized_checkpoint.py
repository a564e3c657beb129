"""Opens safetensors files, and unpacks the matrices of a quantized checkpoint as they are read."""

from pathlib import Path

import torch

from phasesplit.core.sharding import Shard
from phasesplit.kernels.quantized_weight import QuantizedWeight, Weight
from phasesplit.model.config import read_config
from phasesplit.model.formats.layouts import find_layout
from phasesplit.model.formats.stored_matrix import StoredMatrix
from phasesplit.model.quantization_config import CheckpointQuantization
from phasesplit.model.weights import FileWeights, Weights


def open_safetensors(files: list[Path], folder: Path, shard: Shard | None) -> Weights:
    weights, quantization = FileWeights(files, shard), read_config(folder).checkpoint_quantization
    return QuantizedCheckpoint(weights, quantization) if quantization else weights


class QuantizedCheckpoint(Weights):
    """Codes, scales and zero points all reach the digest. The config is in the fingerprint."""

    def __init__(self, files: FileWeights, quantization: CheckpointQuantization) -> None:
        self._files, self._quantization = files, quantization

    def has(self, name: str) -> bool:
        return self._files.has(name) or find_layout(self._matrix(name, ())) is not None

    def read(self, name: str, *shape: int) -> torch.Tensor:
        weight = self._read_quantized(name, shape) if len(shape) > 1 else None
        return weight.dequantize() if weight else self._files.read(name, *shape)

    def read_matrix(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        weight = self._read_quantized(name, shape)
        return weight or self._files.read_matrix(name, *shape, transposed=transposed)

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        self._files.add_to_digest(prefixes)

    def digest(self) -> int:
        return self._files.digest()

    def _matrix(self, name: str, shape: tuple[int, ...]) -> StoredMatrix:
        return StoredMatrix(self._files, self._quantization, name, shape)

    def _read_quantized(self, name: str, shape: tuple[int, ...]) -> QuantizedWeight | None:
        if (layout := find_layout(matrix := self._matrix(name, shape))) is None:
            return None
        read, codes_name = layout
        return read(matrix, codes_name)
