"""The dense MLP block: down(activation(gate(x)) * up(x))."""

from typing import Generic

from phasesplit.core.sharding import split_columns
from phasesplit.kernels.interface import Array, Cache, Matrix
from phasesplit.model.layer_config import MlpConfig
from phasesplit.model.layers.loader import Loader, Projection
from phasesplit.model.layers.output_projection import OutputProjection


class Mlp(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: MlpConfig, prefix: str
    ) -> None:
        self._kernels, self._activation = loader.kernels, config.activation
        hidden, inner = loader.config.hidden_size, config.intermediate_size
        parts = split_columns(inner, loader.shard.degree)
        own = parts[loader.shard.rank]
        gate, up = (Projection(f"{prefix}.{name}_proj", inner, own) for name in ("gate", "up"))
        self._gate_up = loader.matrix(gate, up, inputs=hidden, has_bias=config.bias)
        self._down = OutputProjection(loader, f"{prefix}.down_proj", parts, config.bias)

    def __call__(self, x: Array) -> Array:
        kernels = self._kernels
        return self._down(kernels.gate(kernels.linear(x, self._gate_up), self._activation))
