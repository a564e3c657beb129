"""CUDA graphs of the forward pass. A step is padded to one of a few shapes, and replays its graph.

Launching a step's kernels one by one takes Python longer than a GPU takes to run a small step.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.engine.execution.inputs import Ints
from phasesplit.engine.execution.runtime import OnLayersStored, Runtime, upload
from phasesplit.kernels.interface import Batch
from phasesplit.kernels.kv_cache import KvCache
from phasesplit.model.decoder import Decoder

DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
_PREFILL_SIZES = (16, *range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2049, 128))
# A step with prefill chunks is a chain of graphs, so that a hand-off can send the early layers
# while the later ones are computed.
_LAYERS_PER_GRAPH = 4
_SLOTS_ROW = 5


class GraphShape(NamedTuple):
    """The capacity of one graph, in tokens and in sequences of each phase."""

    tokens: int
    decodes: int
    prefills: int


class StepGraphs:
    """The captured graphs, and the input buffers that they read.

    A padding token belongs to no sequence, and writes its KV to `padding_block`, which the pool
    never allocates. A padding sequence has no tokens.
    """

    def __init__(
        self,
        decoder: Decoder[Any, Any, Any],
        cache: KvCache,
        runtime: Runtime,
        padding_block: int,
        step_tokens: int,
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._device = device = runtime.device
        self._shapes = _shapes_up_to(step_tokens)
        max_tokens = max(shape.tokens for shape in self._shapes)
        max_sequences = max(shape.decodes + shape.prefills for shape in self._shapes)
        # The rows are token ids, positions, query starts, context lengths, state slots, and each
        # layer group's slots. Their width is a multiple of 16, because Triton compiles a kernel
        # again for an unaligned pointer.
        groups, width = len(cache.page_strides), (max(max_tokens, 2 * max_sequences) // 16 + 1) * 16
        self._padding = np.zeros((_SLOTS_ROW + groups, width), np.int32)
        padding_pages = padding_block * np.array(cache.page_strides)
        self._padding[_SLOTS_ROW:] = padding_pages[:, None] * BLOCK_TOKENS
        self._inputs = upload(self._padding, device).clone()
        table_shape = (groups, max_sequences, blocks_for(decoder.max_positions))
        self._tables = torch.zeros(table_shape, dtype=torch.int32, device=device)
        hidden_shape = (max_tokens, decoder.config.hidden_size)
        self._hidden = self._inputs.new_empty(hidden_shape, dtype=decoder.kernels.activation_dtype)
        # The largest first, so that the others fit in the memory that it takes.
        self._replays = {
            shape: runtime.capture(partial(self._forward, shape))
            for shape in sorted(self._shapes, reverse=True)
        }

    def shape_for(self, batch: Batch[Ints]) -> GraphShape | None:
        """The smallest shape that holds the batch, if any does."""
        tokens, decodes = len(batch.token_ids), batch.decoding_sequences
        prefills = len(batch.context_lengths) - decodes
        for shape in self._shapes:
            if tokens <= shape.tokens and decodes <= shape.decodes and prefills <= shape.prefills:
                return shape
        return None

    def load(self, batch: Batch[Ints], shape: GraphShape) -> torch.Tensor:
        """Put a batch in the graphs' input buffers, and return its token ids there."""
        tokens, decodes = len(batch.token_ids), batch.decoding_sequences
        _, sequences, width = batch.block_tables.shape
        # Prefills begin after the shape's last decode, so there is padding on both sides of them.
        prefills = slice(shape.decodes, shape.decodes + sequences - decodes)
        inputs = self._padding.copy()
        inputs[:2, :tokens] = batch.token_ids, batch.positions
        inputs[_SLOTS_ROW:, :tokens] = batch.slots
        query_starts, context_lengths, state_slots = inputs[2:_SLOTS_ROW]
        query_starts[:] = tokens
        query_starts[: shape.decodes] = np.minimum(np.arange(shape.decodes), decodes)
        query_starts[prefills] = batch.query_starts[decodes:-1]
        for row, values in (
            (context_lengths, batch.context_lengths),
            (state_slots.reshape(-1, 2), batch.state_slots),
        ):
            row[:decodes], row[prefills] = values[:decodes], values[decodes:]
        self._inputs.copy_(upload(inputs, self._device))
        # What earlier steps left in the rest of the tables is past every context, and never read.
        tables = upload(batch.block_tables, self._device)
        self._tables[:, :decodes, :width] = tables[:, :decodes]
        if sequences > decodes:
            self._tables[:, prefills, :width] = tables[:, decodes:]
        return self._inputs[0, :tokens]

    def replay(self, shape: GraphShape, on_layers_stored: OnLayersStored) -> Any:
        """Return the final hidden states, which are valid until the next replay."""
        self._replays[shape](on_layers_stored)
        on_layers_stored(self._cache.layout.num_layers - 1)
        return self._decoder.kernels.from_torch(self._hidden)

    def _forward(self, shape: GraphShape, on_layers_stored: OnLayersStored) -> None:
        kernels, sequences = self._decoder.kernels, shape.decodes + shape.prefills
        token_ids, positions = self._inputs[:2, : shape.tokens]
        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            last_visible_positions=positions,
            slots=self._inputs[_SLOTS_ROW:, : shape.tokens],
            query_starts=self._inputs[2, : sequences + 1],
            context_lengths=self._inputs[3, :sequences],
            block_tables=self._tables[:, :sequences],
            state_slots=self._inputs[4, : 2 * sequences].view(sequences, 2),
            decoding_sequences=shape.decodes,
            longest_query=shape.tokens if shape.prefills else 1,
        ).map(kernels.from_torch)

        def on_layer_stored(layer: int) -> None:
            is_last = layer == self._cache.layout.num_layers - 1
            if shape.prefills and (layer + 1) % _LAYERS_PER_GRAPH == 0 and not is_last:
                on_layers_stored(layer)

        hidden = self._decoder.hidden_states(batch, self._cache, on_layer_stored)
        self._hidden[: shape.tokens] = kernels.to_torch(hidden)


def _shapes_up_to(step_tokens: int) -> list[GraphShape]:
    """Decode-only shapes, and then those with prefills, each from small to large."""

    def needed(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes[: 1 + sum(size < step_tokens for size in sizes)]

    # Each unused prefill costs a few empty programs in every layer, so small shapes have few.
    return [GraphShape(size, size, 0) for size in needed(DECODE_SIZES)] + [
        GraphShape(size, min(size, DECODE_SIZES[-1]), min(max(size // 16, 4), 64))
        for size in needed(_PREFILL_SIZES)
    ]
