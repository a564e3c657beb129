"""The forward pass, written once for every kernel back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Batch, Cache, Kernels, Matrix
from phasesplit.model.config import ModelConfig
from phasesplit.model.weights import Weights


@dataclass(frozen=True)
class _Layer(Generic[Array, Matrix]):
    attention_norm: Array
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Array
    gate_up: Matrix
    down: Matrix


class Decoder(Generic[Array, Matrix, Cache]):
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
        # The largest tensors go first, while there is most room for a passing second copy.
        vocabulary = config.vocab_size
        self._embedding = self._matrix({"model.embed_tokens": vocabulary}, config.hidden_size)
        self._head = self._embedding
        if not config.tied_embeddings:
            self._head = self._matrix({"lm_head": vocabulary}, config.hidden_size)
        self._layers = [self._layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = self._norm("model.norm")
        self._rope = kernels.adopt(rope_table(config, max_positions))

    def forward(
        self, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> torch.Tensor:
        """Store the batch's KV, and return the logits of its `logit_rows`."""
        return self.logits(self.hidden_states(batch, cache, on_layer_stored), batch.logit_rows)

    def logits(self, hidden: Array, rows: Array) -> torch.Tensor:
        kernels = self.kernels
        return kernels.expose(kernels.linear(kernels.take_rows(hidden, rows), self._head))

    def hidden_states(
        self, batch: Batch[Array], cache: Cache, on_layer_stored: Callable[[int], None]
    ) -> Array:
        kernels, eps = self.kernels, self.config.norm_eps
        hidden = kernels.embed(batch.token_ids, self._embedding)
        residual = None
        for index, layer in enumerate(self._layers):
            hidden, residual = kernels.add_norm(hidden, residual, layer.attention_norm, eps)
            qkv = kernels.linear(hidden, layer.qkv)
            queries = kernels.rotate_and_store(qkv, self._rope, batch, cache, index)
            on_layer_stored(index)
            hidden = kernels.attend(queries, batch, cache, index)
            hidden = kernels.linear(hidden, layer.attention_out)
            hidden, residual = kernels.add_norm(hidden, residual, layer.mlp_norm, eps)
            hidden = kernels.gated_silu(kernels.linear(hidden, layer.gate_up))
            hidden = kernels.linear(hidden, layer.down)
        return kernels.add_norm(hidden, residual, self._final_norm, eps)[0]

    def _layer(self, prefix: str) -> _Layer[Array, Matrix]:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        query, kv = config.heads * config.head_size, config.kv_heads * config.head_size

        def attention(inputs: int, **outputs: int) -> Matrix:
            named = {f"{prefix}.self_attn.{name}": size for name, size in outputs.items()}
            return self._matrix(named, inputs, config.attention_bias)

        def mlp(inputs: int, **outputs: int) -> Matrix:
            named = {f"{prefix}.mlp.{name}": size for name, size in outputs.items()}
            return self._matrix(named, inputs, config.mlp_bias)

        return _Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=attention(hidden, q_proj=query, k_proj=kv, v_proj=kv),
            attention_out=attention(query, o_proj=hidden),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=mlp(hidden, gate_proj=inner, up_proj=inner),
            down=mlp(inner, down_proj=hidden),
        )

    def _matrix(self, outputs: dict[str, int], inputs: int, has_bias: bool = False) -> Matrix:
        """Merge the projections that read the same input into one product."""

        def merged(suffix: str, *columns: int) -> torch.Tensor:
            read = self._weights.read
            parts = [read(f"{name}.{suffix}", rows, *columns) for name, rows in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self.kernels.pack(merged("weight", inputs), merged("bias") if has_bias else None)

    def _norm(self, name: str) -> Array:
        weight = self._weights.read(f"{name}.weight", self.config.hidden_size)
        return self.kernels.adopt(weight.to(torch.float32, copy=True))


def rope_table(config: ModelConfig, positions: int) -> torch.Tensor:
    """Return [positions, head size]: each pair's cosine, then each pair's sine."""
    rope, size = config.rope, config.head_size
    # In float32 throughout, because models are trained on angles rounded that way.
    frequencies = 1 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies *= torch.tensor([rope.slowdown(pair, size) for pair in range(size // 2)])
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)
