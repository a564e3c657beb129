"""The Gated DeltaNet block: linear attention, with a recurrent state of fixed size and no KV."""

from collections.abc import Callable
from typing import Generic

import torch

from phasesplit.core.activations import Activation
from phasesplit.core.sharding import as_slice, scaled, split_kv_heads
from phasesplit.kernels.interface import Array, Batch, Cache, DeltaNet, Matrix
from phasesplit.model.layer_config import DeltaNetConfig
from phasesplit.model.layers.loader import Loader, Projection
from phasesplit.model.layers.output_projection import OutputProjection

_L2_NORM_EPS = 1e-6


class GatedDeltaNet(Generic[Array, Matrix, Cache]):
    """A rank holds some of the key heads, with the value heads that use them."""

    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: DeltaNetConfig, layer: int
    ) -> None:
        self._kernels, self._config, self._layer = loader.kernels, config, layer
        self._eps, from_torch = loader.config.norm_eps, loader.kernels.from_torch
        prefix, hidden = f"layers.{layer}.linear_attn", loader.config.hidden_size
        heads, value_width = config.value_heads, config.value_heads * config.value_size
        key_width, group = config.key_heads * config.key_size, heads // config.key_heads
        keys_by_rank = split_kv_heads(config.key_heads, loader.shard.degree)
        own_keys = keys_by_rank[loader.shard.rank]
        own_values = scaled(own_keys, group)
        key_columns = torch.tensor(scaled(own_keys, config.key_size))
        value_columns = torch.tensor(scaled(own_values, config.value_size))
        channels = torch.cat([key_columns, key_width + key_columns, 2 * key_width + value_columns])

        def read(name: str, *shape: int) -> torch.Tensor:
            return loader.weights.read(f"{prefix}.{name}", *shape).to(torch.float32, copy=True)

        def projection(name: str, outputs: int, own: range | torch.Tensor) -> Projection:
            return Projection(f"{prefix}.in_proj_{name}", outputs, own)

        self._qkv = loader.matrix(projection("qkv", config.conv_channels, channels), inputs=hidden)
        # These two are a matrix of their own because checkpoints leave them unquantized.
        b, a = (projection(name, heads, own_values) for name in "ba")
        self._b_a = loader.matrix(b, a, inputs=hidden)
        self._gate = loader.matrix(projection("z", value_width, value_columns), inputs=hidden)
        parts = [scaled(each, group * config.value_size) for each in keys_by_rank]
        self._out = OutputProjection(loader, f"{prefix}.out_proj", parts)
        conv = read("conv1d.weight", config.conv_channels, 1, config.conv_taps)
        self._net = DeltaNet(
            len(own_keys),
            config.key_size,
            len(own_values),
            config.value_size,
            config.activation,
            conv_weight=from_torch(conv[channels, 0].T.contiguous()),
            decay_rates=from_torch(read("A_log", heads).exp()[as_slice(own_values)]),
            step_bias=from_torch(read("dt_bias", heads)[as_slice(own_values)]),
        )
        # Keys get a length of 1, and queries 1 / sqrt(size). RMSNorm gives a length of sqrt(size).
        qk_gains = torch.full((2 * len(own_keys), config.key_size), config.key_size**-0.5)
        qk_gains[: len(own_keys)] = 1 / config.key_size
        self._qk_norm = from_torch(qk_gains)
        # Unlike the model's other norms, this one is stored without an offset.
        out_gains = read("norm.weight", config.value_size)
        self._out_norm = from_torch(out_gains.repeat(len(own_values), 1))

    def __call__(
        self, x: Array, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> Array:
        kernels, layer = self._kernels, self._layer
        qkv = kernels.convolve(kernels.linear(x, self._qkv), self._net, batch, cache, layer)
        qkv = kernels.norm_slices(qkv, self._qk_norm, _L2_NORM_EPS / self._config.key_size)
        out = kernels.delta_rule(qkv, kernels.linear(x, self._b_a), self._net, batch, cache, layer)
        on_layer_stored(layer)
        out = kernels.norm_slices(out, self._out_norm, self._eps)
        out = kernels.gate_columns(kernels.linear(x, self._gate), Activation.SILU, out, 0)
        return self._out(out)
