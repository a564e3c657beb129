"""The attention block: QKV projection, RoPE, paged attention and the output projection."""

from collections.abc import Callable
from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Batch, Cache, Matrix
from phasesplit.model.layer_config import AttentionConfig
from phasesplit.model.layers.loader import Loader
from phasesplit.model.rope import Rope


class Attention(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: AttentionConfig, layer: int
    ) -> None:
        self._kernels, self._config, self._layer = loader.kernels, config, layer
        self._eps = loader.config.norm_eps
        prefix, hidden = f"layers.{layer}.self_attn", loader.config.hidden_size
        size, from_torch = config.head_size, loader.kernels.from_torch
        query, kv = config.heads * size, config.kv_heads * size
        outputs = {f"{prefix}.q_proj": query, f"{prefix}.k_proj": kv, f"{prefix}.v_proj": kv}
        self._qkv = loader.matrix(outputs, hidden, config.qkv_bias)
        self._out = loader.matrix({f"{prefix}.o_proj": hidden}, query, config.out_bias)
        self._rope: Array = loader.position_table(rope_table, config.rope, size)
        self._qk_norm: Array | None = None
        self._query_scales: Array | None = None
        self._sinks: Array | None = None
        # The kernels scale scores by 1 / sqrt(head size), so any other factor goes on the queries.
        gain = 1.0 if config.score_scale is None else config.score_scale * size**0.5
        if config.qk_norm:
            q_norm, k_norm = (loader.norm_weight(f"{prefix}.{each}_norm", size) for each in "qk")
            rows = [q_norm * gain] * config.heads + [k_norm] * config.kv_heads
            self._qk_norm, gain = from_torch(torch.stack(rows)), 1.0
        if gain != 1 or config.rope.query_scale_beta:
            self._query_scales = loader.position_table(query_scale_table, config.rope, gain)
        if config.sinks:
            sinks = loader.weights.read(f"{prefix}.sinks", config.heads)
            self._sinks = from_torch(sinks.to(torch.float32, copy=True))

    def __call__(
        self, x: Array, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> Array:
        kernels, config, layer = self._kernels, self._config, self._layer
        qkv = kernels.linear(x, self._qkv)
        if self._qk_norm is not None:
            qkv = kernels.norm_slices(qkv, self._qk_norm, self._eps)
        if self._query_scales is not None:
            width = config.heads * config.head_size
            qkv = kernels.scale_queries(qkv, width, self._query_scales, batch)
        queries = kernels.rotate_and_store(qkv, self._rope, batch, cache, layer)
        on_layer_stored(layer)
        attended = kernels.attend(queries, batch, cache, layer, config.window, self._sinks)
        return kernels.linear(attended, self._out)


def rope_table(rope: Rope, size: int, positions: int) -> torch.Tensor:
    """Return [positions, head size]. A row has the cosines of its angles, and then the sines."""
    # In float32 throughout, because models are trained on angles rounded that way.
    frequencies = 1 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies *= torch.tensor([rope.frequency_scale(pair, size) for pair in range(size // 2)])
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


def query_scale_table(rope: Rope, gain: float, positions: int) -> torch.Tensor:
    """Return the factor on the queries at each position."""
    trained_lengths = torch.arange(positions) // (rope.trained_positions or positions)
    return gain * (1 + rope.query_scale_beta * trained_lengths.float().log1p())
