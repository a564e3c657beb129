"""Loads tensors into a back end's format, for the blocks of a layer."""

from collections.abc import Callable, Hashable
from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Cache, Kernels, Matrix
from phasesplit.model.config import ModelConfig
from phasesplit.model.weights import Weights


class Loader(Generic[Array, Matrix, Cache]):
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels[Array, Matrix, Cache],
        max_positions: int,
    ) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self.max_positions = max_positions
        self._tables: dict[Hashable, Array] = {}

    def matrix(self, outputs: dict[str, int], inputs: int, has_bias: bool = False) -> Matrix:
        """Load projections that share an input, such as Q, K and V, as one merged matrix.

        `outputs` maps each projection's name to its output size.
        """

        def merged(suffix: str, *columns: int) -> torch.Tensor:
            read = self.weights.read
            parts = [read(f"{name}.{suffix}", rows, *columns) for name, rows in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self.kernels.pack(merged("weight", inputs), merged("bias") if has_bias else None)

    def norm_weight(self, name: str, size: int) -> torch.Tensor:
        return self.weights.read(f"{name}.weight", size).float() + self.config.norm_offset

    def position_table(self, make: Callable[..., torch.Tensor], *arguments: Hashable) -> Array:
        """Return `make(*arguments, max_positions)`. Layers with equal arguments share one copy."""
        if (key := (make, arguments)) not in self._tables:
            self._tables[key] = self.kernels.from_torch(make(*arguments, self.max_positions))
        return self._tables[key]
