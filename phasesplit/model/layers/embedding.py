"""The token embeddings and the LM head. Each rank holds a part of the vocabulary."""

from typing import Generic

import torch

from phasesplit.core.sharding import as_slice, split_columns, split_evenly
from phasesplit.kernels.interface import Array, Cache, Matrix
from phasesplit.kernels.quantized_weight import QuantizedWeight, Weight, select_rows
from phasesplit.model.layers.loader import Loader


class EmbeddingAndHead(Generic[Array, Matrix, Cache]):
    def __init__(self, loader: Loader[Array, Matrix, Cache]) -> None:
        config, weights, pack = loader.config, loader.weights, loader.pack
        self._kernels, self._collectives = loader.kernels, loader.collectives
        self._parts = split_columns(config.vocab_size, loader.shard.degree)
        self._own = self._parts[loader.shard.rank]
        starts = [part.start for part in self._parts[1:]]
        self._part_starts = torch.tensor(starts, dtype=torch.int32, device=loader.kernels.device)

        def read(name: str) -> Weight:
            weight = weights.read_matrix(f"{name}.weight", config.vocab_size, config.hidden_size)
            return select_rows(weight, as_slice(self._own))

        embedding = read("embed_tokens")
        self._table = self._head = pack(embedding, None)
        if not config.tied_embeddings:
            del embedding
            self._head = pack(read("lm_head"), None)
        # As in transformers, a stored head that differs is used even if the config says to tie it.
        elif weights.has("lm_head.weight") and not _are_equal(head := read("lm_head"), embedding):
            self._head = pack(head, None)

    def embed(self, token_ids: Array) -> Array:
        kernels = self._kernels
        if not self._collectives:
            return kernels.embed(token_ids, self._table)
        # Every rank looks up a row for every token, and the row from the token's owner is kept.
        ids = kernels.to_torch(token_ids)
        own_ids = (ids - self._own.start).clamp_(0, len(self._own) - 1)
        rows = kernels.embed(kernels.from_torch(own_ids), self._table)
        degree, width = len(self._parts), kernels.to_torch(rows).shape[1]
        parts = split_evenly(degree * width, degree)
        candidates = kernels.to_torch(self._collectives.all_gather(rows, parts))
        owners = torch.bucketize(ids, self._part_starts, right=True)
        owners += torch.arange(0, len(ids) * degree, degree, device=ids.device)
        return kernels.from_torch(candidates.view(-1, width).index_select(0, owners))

    def logits(self, hidden: Array) -> Array:
        own = self._kernels.linear(hidden, self._head)
        return self._collectives.all_gather(own, self._parts) if self._collectives else own


def _are_equal(a: object, b: object) -> bool:
    """Compare two weights, or two fields of quantized ones."""
    if isinstance(a, QuantizedWeight) and isinstance(b, QuantizedWeight):
        return all(map(_are_equal, vars(a).values(), vars(b).values()))
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.equal(b)
    return type(a) is type(b) and a == b
