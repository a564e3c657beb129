"""The decoder-only transformer: one forward pass for every model family and kernel back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Batch, Cache, Collectives, Kernels, Matrix
from phasesplit.kernels.quantized_weight import Weight
from phasesplit.model.config import ModelConfig
from phasesplit.model.layers.embedding import EmbeddingAndHead
from phasesplit.model.layers.layer import Layer
from phasesplit.model.layers.loader import Loader
from phasesplit.model.layers.per_layer_input import PerLayerEmbeddings
from phasesplit.model.weights import Weights


@dataclass(frozen=True)
class _LayerStack(Generic[Array, Matrix, Cache]):
    """The transformer layers and the final norm.

    It makes only kernel calls, so that `Kernels.record` can record it once and replay it.
    """

    config: ModelConfig
    kernels: Kernels[Array, Matrix, Cache]
    per_layer_embeddings: PerLayerEmbeddings[Array, Matrix, Cache] | None
    layers: list[Layer[Array, Matrix, Cache]]
    final_norm: Array

    def __call__(
        self,
        hidden: Array,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
    ) -> Array:
        residual, embed = None, self.per_layer_embeddings
        inputs = embed(hidden, batch) if embed else None
        for layer in self.layers:
            hidden, residual = layer(hidden, residual, inputs, batch, cache, on_layer_stored)
        return self.kernels.add_norm(hidden, residual, self.final_norm, self.config.norm_eps)[0]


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
        collectives: Collectives[Array] | None = None,
        on_matrix: Callable[[Weight], None] = lambda weight: None,
    ) -> None:
        """With `collectives`, this is one rank's shard, and every rank must make the same calls.

        `on_matrix` sees each matrix just before it is packed.
        """
        self.config = config
        self.kernels = kernels
        self.max_positions = max_positions
        loader = Loader(config, weights, kernels, max_positions, collectives, on_matrix)
        self.shard, self.collectives = loader.shard, collectives
        # Load the largest tensors first, while there is most memory for packing's temporary copy.
        self._vocabulary = EmbeddingAndHead(loader)
        per_layer = config.per_layer_input
        per_layer_embeddings = PerLayerEmbeddings(loader, per_layer) if per_layer else None
        layers = [Layer(loader, index) for index in range(config.layers)]
        # The head is linear, so a factor on the logits can go into the norm before it.
        final_norm = loader.norm_weight("norm", config.hidden_size) * config.logit_scale
        stack = _LayerStack(
            config, kernels, per_layer_embeddings, layers, kernels.from_torch(final_norm)
        )
        self._run_layers = kernels.record(stack)

    def logits(self, hidden: Array, rows: Array) -> torch.Tensor:
        """Apply the output head to the given rows of `hidden`."""
        kernels, cap = self.kernels, self.config.logit_soft_cap
        logits = self._vocabulary.logits(kernels.take_rows(hidden, rows))
        return kernels.to_torch(kernels.soft_cap(logits, cap) if cap else logits)

    def hidden_states(
        self,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
        image_rows: Sequence[tuple[int, torch.Tensor]] = (),
    ) -> Array:
        """Run the batch through every layer, writing its KV and state to the cache.

        `on_layer_stored` is called with each layer's index once those are written, so that
        transfer can overlap with later layers. Each item of `image_rows` is (first row, image
        embeddings), which replace the token embeddings from that row on.
        """
        kernels, config = self.kernels, self.config
        hidden = self._vocabulary.embed(batch.token_ids)
        if config.embedding_scale != 1:
            kernels.to_torch(hidden).mul_(config.embedding_scale)
        for first_row, rows in image_rows:
            kernels.to_torch(hidden)[first_row : first_row + len(rows)] = rows
        return self._run_layers(hidden, batch, cache, on_layer_stored)
