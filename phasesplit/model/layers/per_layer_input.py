"""Gemma 4's per-layer embeddings: a small input for each layer, which is added after its MLP."""

from typing import Generic

from phasesplit.kernels.interface import Array, Batch, Cache, Matrix
from phasesplit.model.layer_config import PerLayerInputConfig
from phasesplit.model.layers.loader import Loader


class PerLayerEmbeddings(Generic[Array, Matrix, Cache]):
    """Computes all the layers' inputs, side by side, from the tokens and their embeddings."""

    def __init__(self, loader: Loader[Array, Matrix, Cache], config: PerLayerInputConfig) -> None:
        model, self._kernels = loader.config, loader.kernels
        width = model.layers * config.size
        self._table = loader.matrix({"embed_tokens_per_layer": config.vocab_size}, width)
        self._projection = loader.matrix({"per_layer_model_projection": width}, model.hidden_size)
        # The formula is (norm(projection / sqrt(hidden size)) + table row * sqrt(size)) / sqrt(2).
        # Its factors move into the norm's epsilon and weights, and one factor on the sum.
        gains = loader.norm_weight("per_layer_projection_norm", config.size) * config.size**-0.5
        self._norm = loader.kernels.from_torch(gains.repeat(model.layers, 1))
        self._eps, self._scale = model.norm_eps * model.hidden_size, (config.size / 2) ** 0.5

    def __call__(self, embeddings: Array, batch: Batch[Array]) -> Array:
        kernels = self._kernels
        projected = kernels.linear(embeddings, self._projection)
        projected = kernels.norm_slices(projected, self._norm, self._eps)
        return kernels.add(projected, kernels.embed(batch.token_ids, self._table), self._scale)


class PerLayerInput(Generic[Array, Matrix, Cache]):
    """Gates one layer's input by the hidden state, and projects it to the hidden size."""

    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: PerLayerInputConfig, layer: int
    ) -> None:
        self._kernels, self._activation = loader.kernels, config.activation
        self._eps, self._first_column = loader.config.norm_eps, layer * config.size
        prefix, hidden = f"layers.{layer}", loader.config.hidden_size
        self._gate = loader.matrix({f"{prefix}.per_layer_input_gate": config.size}, hidden)
        self._out = loader.matrix({f"{prefix}.per_layer_projection": hidden}, config.size)
        gains = loader.norm_weight(f"{prefix}.post_per_layer_input_norm", hidden)
        self._norm = loader.kernels.from_torch(gains[None])

    def __call__(self, hidden: Array, inputs: Array) -> Array:
        kernels = self._kernels
        gates = kernels.linear(hidden, self._gate)
        gated = kernels.gate_columns(gates, self._activation, inputs, self._first_column)
        return kernels.norm_slices(kernels.linear(gated, self._out), self._norm, self._eps)
