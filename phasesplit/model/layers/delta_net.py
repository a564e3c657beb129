"""The Gated DeltaNet block: linear attention, with a recurrent state of fixed size and no KV."""

from collections.abc import Callable
from typing import Generic

import torch

from phasesplit.core.activations import Activation
from phasesplit.kernels.interface import Array, Batch, Cache, DeltaNet, Matrix
from phasesplit.model.layer_config import DeltaNetConfig
from phasesplit.model.layers.loader import Loader

_L2_NORM_EPS = 1e-6


class GatedDeltaNet(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: DeltaNetConfig, layer: int
    ) -> None:
        self._kernels, self._config, self._layer = loader.kernels, config, layer
        self._eps, from_torch = loader.config.norm_eps, loader.kernels.from_torch
        prefix, hidden = f"layers.{layer}.linear_attn", loader.config.hidden_size
        heads, value_width = config.value_heads, config.value_heads * config.value_size

        def read(name: str, *shape: int) -> torch.Tensor:
            return loader.weights.read(f"{prefix}.{name}", *shape).to(torch.float32, copy=True)

        widths = {"qkv": config.conv_channels, "b": heads, "a": heads}
        self._in = loader.matrix({f"{prefix}.in_proj_{k}": v for k, v in widths.items()}, hidden)
        self._gate = loader.matrix({f"{prefix}.in_proj_z": value_width}, hidden)
        self._out = loader.matrix({f"{prefix}.out_proj": hidden}, value_width)
        conv = read("conv1d.weight", config.conv_channels, 1, config.conv_taps)
        self._net = DeltaNet(
            config.key_heads,
            config.key_size,
            config.value_heads,
            config.value_size,
            config.activation,
            conv_weight=from_torch(conv[:, 0].T.contiguous()),
            decay_rates=from_torch(read("A_log", heads).exp()),
            step_bias=from_torch(read("dt_bias", heads)),
        )
        # Keys get a length of 1, and queries 1 / sqrt(size). RMSNorm gives a length of sqrt(size).
        qk_gains = torch.full((2 * config.key_heads, config.key_size), config.key_size**-0.5)
        qk_gains[: config.key_heads] = 1 / config.key_size
        self._qk_norm = from_torch(qk_gains)
        # Unlike the model's other norms, this one is stored without an offset.
        self._out_norm = from_torch(read("norm.weight", config.value_size).repeat(heads, 1))

    def __call__(
        self, x: Array, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> Array:
        kernels, layer = self._kernels, self._layer
        projected = kernels.linear(x, self._in)
        qkv = kernels.convolve(projected, self._net, batch, cache, layer)
        qkv = kernels.norm_slices(qkv, self._qk_norm, _L2_NORM_EPS / self._config.key_size)
        out = kernels.delta_rule(qkv, projected, self._net, batch, cache, layer)
        on_layer_stored(layer)
        out = kernels.norm_slices(out, self._out_norm, self._eps)
        out = kernels.gate_columns(kernels.linear(x, self._gate), Activation.SILU, out, 0)
        return kernels.linear(out, self._out)
