"""The decoder-only transformer: one forward pass for every model family and kernel back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Batch, Cache, Kernels, Matrix
from phasesplit.model.config import ModelConfig
from phasesplit.model.layers.layer import Layer
from phasesplit.model.layers.loader import Loader
from phasesplit.model.weights import Weights


@dataclass(frozen=True)
class _LayerStack(Generic[Array, Matrix, Cache]):
    """The transformer layers and the final norm.

    It makes only kernel calls, so that `Kernels.record` can record it once and replay it.
    """

    config: ModelConfig
    kernels: Kernels[Array, Matrix, Cache]
    layers: list[Layer[Array, Matrix, Cache]]
    final_norm: Array

    def __call__(
        self,
        hidden: Array,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
    ) -> Array:
        residual = None
        for layer in self.layers:
            hidden, residual = layer(hidden, residual, batch, cache, on_layer_stored)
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
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.max_positions = max_positions
        loader = Loader(config, weights, kernels, max_positions)
        # Load the largest tensors first, while there is most memory for packing's temporary copy.
        self._embedding, self._head = _load_embedding_and_head(loader)
        layers = [Layer(loader, index) for index in range(config.layers)]
        # The head is linear, so a factor on the logits can go into the norm before it.
        final_norm = loader.norm_weight("norm", config.hidden_size) * config.logit_scale
        stack = _LayerStack(config, kernels, layers, kernels.from_torch(final_norm))
        self._run_layers = kernels.record(stack)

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


def _load_embedding_and_head(loader: Loader[Array, Matrix, Cache]) -> tuple[Matrix, Matrix]:
    config, weights, pack = loader.config, loader.weights, loader.kernels.pack
    shape = (config.vocab_size, config.hidden_size)
    embedding = weights.read("embed_tokens.weight", *shape)
    packed = pack(embedding, None)
    if not config.tied_embeddings:
        del embedding
        return packed, pack(weights.read("lm_head.weight", *shape), None)
    # As in transformers, a stored head that differs is used even if the config says to tie it.
    head = weights.read("lm_head.weight", *shape) if weights.has("lm_head.weight") else embedding
    return packed, packed if head is embedding or head.equal(embedding) else pack(head, None)
