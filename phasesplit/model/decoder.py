"""The decoder-only transformer: one forward pass for every model family and kernel back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Batch, Cache, Kernels, Matrix
from phasesplit.model.config import ModelConfig
from phasesplit.model.rope import Rope
from phasesplit.model.weights import Weights


@dataclass(frozen=True)
class _Layer(Generic[Array, Matrix]):
    attention_norm: Array
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Array
    gate_up: Matrix
    down: Matrix
    window: int
    rope: Array
    head_norms: Array | None
    attention_out_norm: Array | None
    mlp_out_norm: Array | None


@dataclass(frozen=True)
class _LayerStack(Generic[Array, Matrix, Cache]):
    """The transformer layers and the final norm.

    It makes only kernel calls, so that `Kernels.record` can record it once and replay it.
    """

    config: ModelConfig
    kernels: Kernels[Array, Matrix, Cache]
    layers: list[_Layer[Array, Matrix]]
    final_norm: Array

    def __call__(
        self,
        hidden: Array,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
    ) -> Array:
        kernels, config, eps = self.kernels, self.config, self.config.norm_eps

        def normed(x: Array, gains: Array | None) -> Array:
            return x if gains is None else kernels.norm_slices(x, gains, eps)

        residual = None
        for index, layer in enumerate(self.layers):
            hidden, residual = kernels.add_norm(hidden, residual, layer.attention_norm, eps)
            qkv = normed(kernels.linear(hidden, layer.qkv), layer.head_norms)
            queries = kernels.rotate_and_store(qkv, layer.rope, batch, cache, index)
            on_layer_stored(index)
            hidden = kernels.attend(queries, batch, cache, index, layer.window)
            hidden = normed(kernels.linear(hidden, layer.attention_out), layer.attention_out_norm)
            hidden, residual = kernels.add_norm(hidden, residual, layer.mlp_norm, eps)
            hidden = kernels.gate(kernels.linear(hidden, layer.gate_up), config.activation)
            hidden = normed(kernels.linear(hidden, layer.down), layer.mlp_out_norm)
        return kernels.add_norm(hidden, residual, self.final_norm, eps)[0]


class Decoder(Generic[Array, Matrix, Cache]):
    """Loads a model's weights into a back end's format, and runs the model.

    A step calls `hidden_states` for all its tokens, and then `logits` for the rows that it samples.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels[Array, Matrix, Cache],
        max_positions: int,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.max_positions = max_positions
        self._weights = weights
        # Load the largest tensors first, while there is most memory for packing's temporary copy.
        vocabulary = config.vocab_size
        self._embedding = self._matrix({"embed_tokens": vocabulary}, config.hidden_size)
        self._head = self._embedding
        if not config.tied_embeddings:
            self._head = self._matrix({"lm_head": vocabulary}, config.hidden_size)
        self._ropes = {
            rope: kernels.from_torch(rope_table(rope, config.head_size, max_positions))
            for rope in set(map(config.rope_of, range(config.layers)))
        }
        layers = [self._layer(index) for index in range(config.layers)]
        final_norm = kernels.from_torch(self._norm_weight("norm", config.hidden_size))
        self._run_layers = kernels.record(_LayerStack(config, kernels, layers, final_norm))

    def logits(self, hidden: Array, rows: Array) -> torch.Tensor:
        """Apply the output head to the given rows of `hidden`."""
        kernels = self.kernels
        return kernels.to_torch(kernels.linear(kernels.take_rows(hidden, rows), self._head))

    def hidden_states(
        self,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
        image_rows: Sequence[tuple[int, torch.Tensor]] = (),
    ) -> Array:
        """Run the batch through every layer, writing its KV to the cache.

        `on_layer_stored` is called with each layer's index once its KV is written, so that KV
        transfer can overlap with later layers. Each item of `image_rows` is (first row, image
        embeddings), which replace the token embeddings from that row on.
        """
        kernels, config = self.kernels, self.config
        hidden = kernels.embed(batch.token_ids, self._embedding)
        if config.embedding_scale != 1:
            kernels.to_torch(hidden).mul_(config.embedding_scale)
        for first_row, rows in image_rows:
            kernels.to_torch(hidden)[first_row : first_row + len(rows)] = rows
        return self._run_layers(hidden, batch, cache, on_layer_stored)

    def _layer(self, index: int) -> _Layer[Array, Matrix]:
        config, prefix, from_torch = self.config, f"layers.{index}", self.kernels.from_torch
        hidden, inner = config.hidden_size, config.intermediate_size
        query, kv = config.heads * config.head_size, config.kv_heads * config.head_size

        def attention(inputs: int, has_bias: bool, **outputs: int) -> Matrix:
            named = {f"{prefix}.self_attn.{name}": size for name, size in outputs.items()}
            return self._matrix(named, inputs, has_bias)

        def mlp(inputs: int, **outputs: int) -> Matrix:
            named = {f"{prefix}.mlp.{name}": size for name, size in outputs.items()}
            return self._matrix(named, inputs, config.mlp_bias)

        def norm(name: str) -> torch.Tensor:
            return self._norm_weight(f"{prefix}.{name}_layernorm", hidden)

        def output_norm(name: str) -> Array | None:
            return from_torch(norm(name)[None]) if config.output_norms else None

        return _Layer(
            attention_norm=from_torch(norm("input")),
            qkv=attention(hidden, config.qkv_bias, q_proj=query, k_proj=kv, v_proj=kv),
            attention_out=attention(query, config.attention_out_bias, o_proj=hidden),
            mlp_norm=from_torch(
                norm("pre_feedforward" if config.output_norms else "post_attention")
            ),
            gate_up=mlp(hidden, gate_proj=inner, up_proj=inner),
            down=mlp(inner, down_proj=hidden),
            window=config.windows[index],
            rope=self._ropes[config.rope_of(index)],
            head_norms=from_torch(self._qk_norm_weights(prefix)) if config.head_norms else None,
            attention_out_norm=output_norm("post_attention"),
            mlp_out_norm=output_norm("post_feedforward"),
        )

    def _matrix(self, outputs: dict[str, int], inputs: int, has_bias: bool = False) -> Matrix:
        """Load projections that share an input, such as Q, K and V, as one merged matrix.

        `outputs` maps each projection's name to its output size.
        """

        def merged(suffix: str, *columns: int) -> torch.Tensor:
            read = self._weights.read
            parts = [read(f"{name}.{suffix}", rows, *columns) for name, rows in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self.kernels.pack(merged("weight", inputs), merged("bias") if has_bias else None)

    def _qk_norm_weights(self, prefix: str) -> torch.Tensor:
        """Return [query heads + KV heads, head size]: one row of norm weights for each head."""
        config = self.config
        query = self._norm_weight(f"{prefix}.self_attn.q_norm", config.head_size)
        key = self._norm_weight(f"{prefix}.self_attn.k_norm", config.head_size)
        return torch.stack([query * config.query_gain] * config.heads + [key] * config.kv_heads)

    def _norm_weight(self, name: str, size: int) -> torch.Tensor:
        return self._weights.read(f"{name}.weight", size).float() + self.config.norm_offset


def rope_table(rope: Rope, size: int, positions: int) -> torch.Tensor:
    """Return [positions, head size]. A row has the cosines of its angles, and then the sines."""
    # In float32 throughout, because models are trained on angles rounded that way.
    frequencies = 1 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies *= torch.tensor([rope.frequency_scale(pair, size) for pair in range(size // 2)])
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)
