"""The transformer layers of a SigLIP vision tower, run on the same kernels as the decoder.

Gemma 3 and SmolVLM both use this tower. On the CPU kernels, all threads share the work of one image
tile, and the result is bit-identical at any thread count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch

from phasesplit.core.activations import Activation
from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec
from phasesplit.kernels.interface import Array, Batch, Cache, Kernels, Matrix
from phasesplit.model.weights import Weights


@dataclass(frozen=True)
class _Layer(Generic[Array, Matrix]):
    attention_norm: tuple[Array, Array]
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: tuple[Array, Array]
    up: Matrix
    down: Matrix


class SiglipLayers(torch.nn.Module, Generic[Array, Matrix, Cache]):
    """Runs one tile's [1, patches, width] embeddings through every layer and the final norm.

    A tile is treated as one sequence with bidirectional attention. Its KV is not needed after each
    layer, so all layers reuse a one-layer cache.
    """

    def __init__(
        self,
        config: Any,
        weights: Weights,
        kernels: Kernels[Array, Matrix, Cache],
        count_threads: Callable[[], int],
    ) -> None:
        """`config` is transformers' config of the tower.

        `count_threads` is called at each layer, so borrowed cores are returned mid-tile.
        """
        super().__init__()
        self.kernels = kernels
        self._activation, self._eps = Activation(config.hidden_act), config.layer_norm_eps
        width, inner = config.hidden_size, config.intermediate_size

        def norm(name: str) -> tuple[Array, Array]:
            gain, bias = (weights.read(f"{name}.{each}", width) for each in ("weight", "bias"))
            return kernels.from_torch(gain.float()), kernels.from_torch(bias.float())

        def matrix(outputs: int, inputs: int, *names: str) -> Matrix:
            weight = torch.cat([weights.read(f"{name}.weight", outputs, inputs) for name in names])
            bias = torch.cat([weights.read(f"{name}.bias", outputs) for name in names])
            return kernels.pack(weight, bias)

        self._layers = [
            _Layer(
                attention_norm=norm(f"{layer}.layer_norm1"),
                qkv=matrix(width, width, *(f"{layer}.self_attn.{each}_proj" for each in "qkv")),
                attention_out=matrix(width, width, f"{layer}.self_attn.out_proj"),
                mlp_norm=norm(f"{layer}.layer_norm2"),
                up=matrix(inner, width, f"{layer}.mlp.fc1"),
                down=matrix(width, inner, f"{layer}.mlp.fc2"),
            )
            for layer in (f"encoder.layers.{index}" for index in range(config.num_hidden_layers))
        ]
        self._final_norm = norm("post_layernorm")
        patches, heads = (config.image_size // config.patch_size) ** 2, config.num_attention_heads
        size = width // heads
        layout = KvLayout([KvSpec(heads, size)], kernels.dtype.itemsize)
        self._cache = kernels.new_cache(layout, blocks_for(patches))
        self._batch = _one_bidirectional_sequence(patches).map(kernels.from_torch)
        # The tower has no RoPE, so every angle is zero: cosines of 1, and then sines of 0.
        rope = torch.cat([torch.ones(patches, size // 2), torch.zeros(patches, size // 2)], dim=1)
        self._rope = kernels.from_torch(rope)
        self._replay = kernels.record(self._run_layers)
        self._count_threads = count_threads

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        def update_threads(layer: int) -> None:
            self.kernels.use_threads(self._count_threads())

        update_threads(0)
        hidden = self.kernels.from_torch(embeddings[0])
        hidden = self._replay(hidden, self._batch, self._cache, update_threads)
        return self.kernels.to_torch(hidden)[None]

    def _run_layers(
        self, hidden: Array, batch: Batch[Array], cache: Cache, on_layer: Callable[[int], None]
    ) -> Array:
        kernels, eps, residual = self.kernels, self._eps, None
        for index, layer in enumerate(self._layers):
            hidden, residual = kernels.add_layer_norm(hidden, residual, *layer.attention_norm, eps)
            qkv = kernels.linear(hidden, layer.qkv)
            queries = kernels.rotate_and_store(qkv, self._rope, batch, cache, 0)
            on_layer(index)
            hidden = kernels.linear(kernels.attend(queries, batch, cache, 0), layer.attention_out)
            hidden, residual = kernels.add_layer_norm(hidden, residual, *layer.mlp_norm, eps)
            hidden = kernels.activate(kernels.linear(hidden, layer.up), self._activation)
            hidden = kernels.linear(hidden, layer.down)
        return kernels.add_layer_norm(hidden, residual, *self._final_norm, eps)[0]


def _one_bidirectional_sequence(tokens: int) -> Batch[torch.Tensor]:
    positions = torch.arange(tokens)
    return Batch(
        token_ids=torch.zeros(tokens),
        positions=positions,
        last_visible_positions=torch.full((tokens,), tokens - 1),
        slots=positions[None],
        query_starts=torch.tensor([0, tokens]),
        context_lengths=torch.tensor([tokens]),
        block_tables=torch.arange(blocks_for(tokens))[None, None],
        state_slots=torch.zeros(1, 2),
        decoding_sequences=0,
        longest_query=tokens,
    ).map(torch.Tensor.int)
