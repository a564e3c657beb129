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
        self._kv_layer = layer if config.kv_source is None else config.kv_source
        prefix, hidden = f"layers.{layer}.self_attn", loader.config.hidden_size
        size, from_torch = config.head_size, loader.kernels.from_torch
        self._qkv, self._gate = _load_projections(loader, config, prefix)
        outputs = {f"{prefix}.o_proj": hidden}
        self._out = loader.matrix(outputs, config.heads * size, config.out_bias)
        self._rope: Array = loader.position_table(rope_table, config.rope, size)
        self._qk_norm: Array | None = None
        self._query_scales: Array | None = None
        self._sinks: Array | None = None
        # The kernels scale scores by 1 / sqrt(head size), so any other factor goes on the queries.
        gain = 1.0 if config.score_scale is None else config.score_scale * size**0.5
        if config.qk_norm:
            rows = [loader.norm_weight(f"{prefix}.q_norm", size) * gain] * config.heads
            if config.kv_projections:
                rows += [loader.norm_weight(f"{prefix}.k_norm", size)] * config.kv_heads
                rows += [torch.ones_like(rows[0])] * (config.kv_heads * config.value_norm)
            gains = _in_rotary_order(torch.stack(rows).flatten(), config)
            self._qk_norm, gain = from_torch(gains.view(-1, size)), 1.0
        if gain != 1 or config.rope.query_scale_beta:
            self._query_scales = loader.position_table(query_scale_table, config.rope, gain)
        if config.sinks:
            sinks = loader.weights.read(f"{prefix}.sinks", config.heads)
            self._sinks = from_torch(sinks.to(torch.float32, copy=True))

    def __call__(
        self, x: Array, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> Array:
        kernels, config, layer = self._kernels, self._config, self._kv_layer
        qkv = kernels.linear(x, self._qkv)
        if self._qk_norm is not None:
            qkv = kernels.norm_slices(qkv, self._qk_norm, self._eps)
        if self._query_scales is not None:
            width = config.heads * config.head_size
            qkv = kernels.scale_queries(qkv, width, self._query_scales, batch)
        rotate = kernels.rotate_and_store if config.kv_projections else kernels.rotate_queries
        queries = rotate(qkv, self._rope, batch, cache, layer)
        on_layer_stored(self._layer)
        attended = kernels.attend(queries, batch, cache, layer, config.window, self._sinks)
        if self._gate is not None:
            attended = kernels.sigmoid_gate(attended, kernels.linear(x, self._gate))
        return kernels.linear(attended, self._out)


def _load_projections(
    loader: Loader[Array, Matrix, Cache], config: AttentionConfig, prefix: str
) -> tuple[Matrix, Matrix | None]:
    """Return the merged QKV matrix, which has only Q if the KV is shared, and the output gate's."""

    def read(suffix: str, *columns: int) -> list[torch.Tensor]:
        def part(name: str, heads: int) -> torch.Tensor:
            rows = heads * config.head_size
            return loader.weights.read(f"{prefix}.{name}_proj.{suffix}", rows, *columns)

        # Each head's gate is stored after its query.
        stored = part("q", config.heads * (1 + config.output_gate))
        by_head = stored.view(config.heads, -1, config.head_size, *columns)
        query, *gate = (each.flatten(0, 1) for each in by_head.unbind(1))
        kv = [part(name, config.kv_heads) for name in config.kv_projections]
        rotated = [_in_rotary_order(each, config) for each in (query, *kv[:1])]
        return [torch.cat(rotated + kv[-1:]), *gate]

    weights = read("weight", loader.config.hidden_size)
    biases = read("bias") if config.qkv_bias else [None] * len(weights)
    qkv, *gate = map(loader.kernels.pack, weights, biases)
    return qkv, gate[0] if gate else None


def _in_rotary_order(rows: torch.Tensor, config: AttentionConfig) -> torch.Tensor:
    """Reorder each head's rows so that RoPE's pairs are half a head apart, as the kernels expect.

    Partial RoPE pairs dimensions within the start of a head. Scores are the same in any order that
    queries and keys share.
    """
    size, pairs = config.head_size, config.rope.rotated_pairs(config.head_size)
    if 2 * pairs == size or config.rope.kind == "proportional":
        return rows
    middle = size // 2 + pairs
    order = [
        *range(pairs),
        *range(2 * pairs, middle),
        *range(pairs, 2 * pairs),
        *range(middle, size),
    ]
    return rows.view(-1, size, *rows.shape[1:])[:, order].flatten(0, 1)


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
