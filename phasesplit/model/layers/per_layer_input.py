"""Gemma 4's per-layer embeddings: a small input for each layer, which is added after its MLP."""

from typing import Generic

from phasesplit.core.sharding import split_columns
from phasesplit.kernels.interface import Array, Batch, Cache, Matrix
from phasesplit.kernels.quantized_weight import select_columns
from phasesplit.model.layer_config import PerLayerInputConfig
from phasesplit.model.layers.loader import Loader, Projection


class PerLayerEmbeddings(Generic[Array, Matrix, Cache]):
    """Computes all the layers' inputs, side by side, from the tokens and their embeddings."""

    def __init__(self, loader: Loader[Array, Matrix, Cache], config: PerLayerInputConfig) -> None:
        model, self._kernels = loader.config, loader.kernels
        width = model.layers * config.size
        # The table is about half of such a model, so each rank holds only some of its columns.
        self._collectives = loader.collectives
        self._parts = split_columns(width, loader.shard.degree)
        shape, own = (config.vocab_size, width), self._parts[loader.shard.rank]
        table = loader.weights.read_matrix("embed_tokens_per_layer.weight", *shape)
        self._table = loader.pack(select_columns(table, own), None)
        projection = Projection("per_layer_model_projection", width)
        self._projection = loader.matrix(projection, inputs=model.hidden_size)
        # The formula is (norm(projection / sqrt(hidden size)) + table row * sqrt(size)) / sqrt(2).
        # Its factors move into the norm's epsilon and weights, and one factor on the sum.
        gains = loader.norm_weight("per_layer_projection_norm", config.size) * config.size**-0.5
        self._norm = loader.kernels.from_torch(gains.repeat(model.layers, 1))
        self._eps, self._scale = model.norm_eps * model.hidden_size, (config.size / 2) ** 0.5

    def __call__(self, embeddings: Array, batch: Batch[Array]) -> Array:
        kernels = self._kernels
        projected = kernels.linear(embeddings, self._projection)
        projected = kernels.norm_slices(projected, self._norm, self._eps)
        rows = kernels.embed(batch.token_ids, self._table)
        if self._collectives:
            rows = self._collectives.all_gather(rows, self._parts)
        return kernels.add(projected, rows, self._scale)


class PerLayerInput(Generic[Array, Matrix, Cache]):
    """Gates one layer's input by the hidden state, and projects it to the hidden size."""

    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: PerLayerInputConfig, layer: int
    ) -> None:
        self._kernels, self._activation = loader.kernels, config.activation
        self._eps, self._first_column = loader.config.norm_eps, layer * config.size
        prefix, hidden = f"layers.{layer}", loader.config.hidden_size
        gate = Projection(f"{prefix}.per_layer_input_gate", config.size)
        self._gate = loader.matrix(gate, inputs=hidden)
        out = Projection(f"{prefix}.per_layer_projection", hidden)
        self._out = loader.matrix(out, inputs=config.size)
        gains = loader.norm_weight(f"{prefix}.post_per_layer_input_norm", hidden)
        self._norm = loader.kernels.from_torch(gains[None])

    def __call__(self, hidden: Array, inputs: Array) -> Array:
        kernels = self._kernels
        gates = kernels.linear(hidden, self._gate)
        gated = kernels.gate_columns(gates, self._activation, inputs, self._first_column)
        return kernels.norm_slices(kernels.linear(gated, self._out), self._norm, self._eps)
