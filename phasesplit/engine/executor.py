"""Runs steps on the model, in two halves so that host work can overlap device work."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from phasesplit.core.sampling import Sampled
from phasesplit.engine.batch import lay_out, tiles_in
from phasesplit.engine.decode_graphs import DecodeGraphs
from phasesplit.engine.runtime import Runtime, upload
from phasesplit.engine.sampler import Choices, Row, sample
from phasesplit.engine.scoring import score
from phasesplit.engine.sequence import Sequence, Slice, Step
from phasesplit.kernels.interface import KvShape
from phasesplit.model.decoder import Decoder


@dataclass(frozen=True)
class Launched:
    step: Step
    rows: list[Row]
    choices: Choices
    """On the host, and valid once `done` is."""
    scores: list[tuple[Sequence, torch.Tensor]]
    done: Future[None]

    def collect(self) -> list[Sampled]:
        self.done.result()
        for sequence, rows in self.scores:
            sequence.prompt_scores += rows.numpy().tobytes()
        return self.choices.read(self.rows)


class Executor:
    def __init__(
        self, decoder: Decoder[Any, Any, Any], runtime: Runtime, shape: KvShape, blocks: int
    ) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.runtime = runtime
        self.cache = self.kernels.new_cache(shape, blocks + 1)
        self.graphs: DecodeGraphs | None = None
        self._spare_block = blocks
        self._last_choices = torch.empty(0)
        self._last_row_of: dict[Sequence, int] = {}

    def capture_graphs(self) -> None:
        self.graphs = DecodeGraphs(self.decoder, self.cache, self.runtime, self._spare_block)

    def launch(self, step: Step, on_layer_stored: Callable[[int], None]) -> Launched:
        """Queue a step on the device, without waiting for it or for the step before."""
        sampling = [piece for piece in step if piece.samples]
        rows = [_row(piece) for piece in sampling]
        on_host: list[Choices] = []
        scores: list[tuple[Sequence, torch.Tensor]] = []

        def compute() -> None:
            where = self.runtime.sampling_device
            logits_of, last_ids = self._forward(step, on_layer_stored, scores)
            choices = sample(lambda span: logits_of(span).to(where), rows, last_ids.to(where))
            self._last_choices = choices.token_ids
            self._last_row_of = {piece.sequence: row for row, piece in enumerate(sampling)}
            on_host.append(choices.start_download())

        done = self.runtime.compute.submit(compute)
        return Launched(step, rows, on_host[0], scores, done)

    def _forward(
        self,
        step: Step,
        on_layer_stored: Callable[[int], None],
        scores: list[tuple[Sequence, torch.Tensor]],
    ) -> tuple[Callable[[slice], torch.Tensor], torch.Tensor]:
        """Return a way to get the logits of the slices that sample, and the last token of each."""
        arrays, image_rows = lay_out(step), _take_image_rows(step)
        if self.graphs and not image_rows and self.graphs.can_run(arrays):
            token_ids = self.graphs.load(arrays)
            self._fill_in_last_tokens(step, token_ids)
            logits = self.graphs.replay(len(step))
            for layer in range(self.cache.shape.layers):
                on_layer_stored(layer)
            return logits.__getitem__, token_ids
        batch = arrays.map(lambda array: upload(array, self.runtime.device))
        self._fill_in_last_tokens(step, batch.token_ids)
        hidden = self.decoder.hidden_states(
            batch.map(self.kernels.adopt), self.cache, on_layer_stored, image_rows
        )

        def logits_of(rows: range) -> torch.Tensor:
            chosen = upload(np.array(rows, np.int32), self.runtime.device)
            return self.decoder.logits(hidden, self.kernels.adopt(chosen))

        for piece, first_row in zip(step, arrays.query_starts.tolist(), strict=False):
            scores += [(piece.sequence, rows) for rows in score(piece, first_row, logits_of)]
        return (
            lambda span: self.decoder.logits(hidden, self.kernels.adopt(batch.logit_rows[span])),
            batch.token_ids.index_select(0, batch.logit_rows),
        )

    def _fill_in_last_tokens(self, step: Step, token_ids: torch.Tensor) -> None:
        # Slices of one token come first in a step, so a slice's index is also its row.
        rows = [row for row, piece in enumerate(step) if piece.follows_step]
        if rows:
            sources = [self._last_row_of[step[row].sequence] for row in rows]
            to, from_ = upload(np.array([rows, sources], np.int64), token_ids.device)
            token_ids.index_copy_(0, to, self._last_choices.index_select(0, from_).int())


def _take_image_rows(step: Step) -> list[tuple[int, torch.Tensor]]:
    taken = []
    for piece, tile, first_row in tiles_in(step):
        embeddings, span = piece.sequence.embeddings, tile.span
        rows = embeddings.pop(tile) if piece.end >= span.stop else embeddings[tile]
        taken.append((first_row, rows[max(0, piece.start - span.start) : piece.end - span.start]))
    return taken


def _row(piece: Slice) -> Row:
    sequence = piece.sequence
    earlier_ids = sequence.token_ids[: piece.end - 1] if piece.sampling.has_penalty else ()
    prompt_tokens = len(sequence.job.prompt_ids)
    return Row(piece.sampling, piece.next_position, prompt_tokens, earlier_ids, sequence.token_mask)
