"""The dense MLP block: down(activation(gate(x)) * up(x))."""

from typing import Generic

from phasesplit.kernels.interface import Array, Cache, Matrix
from phasesplit.model.layer_config import MlpConfig
from phasesplit.model.layers.loader import Loader


class Mlp(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: MlpConfig, prefix: str
    ) -> None:
        self._kernels, self._activation = loader.kernels, config.activation
        hidden, inner = loader.config.hidden_size, config.intermediate_size
        outputs = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        self._gate_up = loader.matrix(outputs, hidden, config.bias)
        self._down = loader.matrix({f"{prefix}.down_proj": hidden}, inner, config.bias)

    def __call__(self, x: Array) -> Array:
        kernels = self._kernels
        gated = kernels.gate(kernels.linear(x, self._gate_up), self._activation)
        return kernels.linear(gated, self._down)
