"""The attention block: QKV projection, RoPE, paged attention and the output projection."""

from collections.abc import Callable
from typing import Generic

import torch

from phasesplit.core.sharding import as_slice, scaled, split_kv_heads, split_query_heads
from phasesplit.kernels.interface import Array, Batch, Cache, Matrix
from phasesplit.model.layer_config import AttentionConfig
from phasesplit.model.layers.loader import Loader, Projection
from phasesplit.model.layers.output_projection import OutputProjection
from phasesplit.model.rope import Rope


class Attention(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: AttentionConfig, layer: int
    ) -> None:
        self._kernels, self._config, self._layer = loader.kernels, config, layer
        self._eps = loader.config.norm_eps
        self._kv_layer = layer if config.kv_source is None else config.kv_source
        prefix, (rank, degree) = f"layers.{layer}.self_attn", loader.shard
        size, from_torch = config.head_size, loader.kernels.from_torch
        heads_by_rank = split_query_heads(config.heads, config.kv_heads, degree)
        heads, kv_heads = heads_by_rank[rank], split_kv_heads(config.kv_heads, degree)[rank]
        self._query_width = len(heads) * size
        self._qkv, self._gate = _load_projections(loader, config, prefix, heads, kv_heads)
        parts = [scaled(each, size) for each in heads_by_rank]
        self._out = OutputProjection(loader, f"{prefix}.o_proj", parts, config.out_bias)
        self._rope: Array = loader.position_table(rope_table, config.rope, size)
        self._qk_norm: Array | None = None
        self._query_scales: Array | None = None
        self._sinks: Array | None = None
        # The kernels scale scores by 1 / sqrt(head size), so any other factor goes on the queries.
        gain = 1.0 if config.score_scale is None else config.score_scale * size**0.5
        if config.qk_norm:
            rows = [loader.norm_weight(f"{prefix}.q_norm", size) * gain] * len(heads)
            if config.kv_projections:
                rows += [loader.norm_weight(f"{prefix}.k_norm", size)] * len(kv_heads)
                rows += [torch.ones_like(rows[0])] * (len(kv_heads) * config.value_norm)
            self._qk_norm, gain = from_torch(torch.stack(rows)[:, _rotary_order(config)]), 1.0
        if gain != 1 or config.rope.query_scale_beta:
            self._query_scales = loader.position_table(query_scale_table, config.rope, gain)
        if config.sinks:
            sinks = loader.weights.read(f"{prefix}.sinks", config.heads)[as_slice(heads)]
            self._sinks = from_torch(sinks.to(torch.float32, copy=True))

    def __call__(
        self, x: Array, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> Array:
        kernels, config, layer = self._kernels, self._config, self._kv_layer
        qkv = kernels.linear(x, self._qkv)
        if self._qk_norm is not None:
            qkv = kernels.norm_slices(qkv, self._qk_norm, self._eps)
        if self._query_scales is not None:
            qkv = kernels.scale_queries(qkv, self._query_width, self._query_scales, batch)
        rotate = kernels.rotate_and_store if config.kv_projections else kernels.rotate_queries
        queries = rotate(qkv, self._rope, batch, cache, layer)
        on_layer_stored(self._layer)
        attended = kernels.attend(queries, batch, cache, layer, config.window, self._sinks)
        if self._gate is not None:
            attended = kernels.sigmoid_gate(attended, kernels.linear(x, self._gate))
        return self._out(attended)


def _load_projections(
    loader: Loader[Array, Matrix, Cache],
    config: AttentionConfig,
    prefix: str,
    heads: range,
    kv_heads: range,
) -> tuple[Matrix, Matrix | None]:
    """Return the merged QKV matrix, which has only Q if the KV is shared, and the output gate's."""
    size = config.head_size
    rotary, in_order = _rotary_order(config), torch.arange(size)

    def part(name: str, dimensions: torch.Tensor) -> Projection:
        """Take these dimensions of each of this rank's heads."""
        stored, own, stride = config.kv_heads, kv_heads, size
        if name == "q":  # Each head's gate is stored after its query.
            stored, own, stride = config.heads, heads, size * (1 + config.output_gate)
        rows = torch.arange(own.start, own.stop)[:, None] * stride + dimensions
        return Projection(f"{prefix}.{name}_proj", stored * stride, rows.flatten())

    def merge(*parts: Projection) -> Matrix:
        return loader.matrix(*parts, inputs=loader.config.hidden_size, has_bias=config.qkv_bias)

    names = config.kv_projections
    kv = [part("k", rotary), part(names[-1], in_order)] if names else []
    gate = merge(part("q", size + in_order)) if config.output_gate else None
    return merge(part("q", rotary), *kv), gate


def _rotary_order(config: AttentionConfig) -> torch.Tensor:
    """Order a head's dimensions so that RoPE's pairs are half a head apart, as the kernels expect.

    Partial RoPE pairs dimensions within the start of a head. Scores are the same in any order that
    queries and keys share.
    """
    size, pairs = config.head_size, config.rope.rotated_pairs(config.head_size)
    if config.rope.kind == "proportional":
        return torch.arange(size)
    middle = size // 2 + pairs
    return torch.tensor(
        [*range(pairs), *range(2 * pairs, middle), *range(pairs, 2 * pairs), *range(middle, size)]
    )


def rope_table(rope: Rope, size: int, positions: int) -> torch.Tensor:
    """Return [positions, 2 x rotated pairs]. A row has its angles' cosines, and then the sines."""
    pairs = rope.rotated_pairs(size)
    size = size if rope.kind == "proportional" else 2 * pairs
    # In float32 throughout, because models are trained on angles rounded that way.
    frequencies = 1 / rope.theta ** (torch.arange(0, 2 * pairs, 2, dtype=torch.float32) / size)
    frequencies *= torch.tensor([rope.frequency_scale(pair, size) for pair in range(pairs)])
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


def query_scale_table(rope: Rope, gain: float, positions: int) -> torch.Tensor:
    """Return the factor on the queries at each position."""
    trained_lengths = torch.arange(positions) // (rope.trained_positions or positions)
    return gain * (1 + rope.query_scale_beta * trained_lengths.float().log1p())
