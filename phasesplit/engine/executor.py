"""Runs steps on the model, in two halves so that host work can overlap device work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from phasesplit.core.sampling import Sampled
from phasesplit.engine.batch import lay_out
from phasesplit.engine.sampler import Choices, Row, sample
from phasesplit.engine.sequence import Sequence, Slice, Step
from phasesplit.kernels.interface import Batch, KvCache
from phasesplit.model.decoder import Decoder


@dataclass(frozen=True)
class Launched:
    step: Step
    rows: list[Row]
    choices: Choices


class Executor:
    def __init__(self, decoder: Decoder[Any, Any, Any], cache: KvCache) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.cache = cache
        self._last_choices = torch.empty(0)
        self._last_row_of: dict[Sequence, int] = {}

    def launch(self, step: Step, on_layer_stored: Callable[[int], None]) -> Launched:
        adopt, expose = self.kernels.adopt, self.kernels.expose
        arrays = vars(lay_out(step))
        batch = Batch(**{name: adopt(torch.from_numpy(array)) for name, array in arrays.items()})
        token_ids = expose(batch.token_ids)
        self._fill_in_last_tokens(step, token_ids)
        logits = self.decoder.forward(batch, self.cache, on_layer_stored)
        sampling = [piece for piece in step if piece.samples]
        rows = [_row(piece) for piece in sampling]
        choices = sample(logits, rows, token_ids.index_select(0, expose(batch.logit_rows)))
        self._last_choices = choices.token_ids
        self._last_row_of = {piece.sequence: row for row, piece in enumerate(sampling)}
        return Launched(step, rows, choices)

    def collect(self, launched: Launched) -> list[Sampled]:
        return launched.choices.read(launched.rows)

    def _fill_in_last_tokens(self, step: Step, token_ids: torch.Tensor) -> None:
        # Slices of one token come first in a step, so a slice's index is also its row.
        pairs = [
            (row, self._last_row_of[piece.sequence])
            for row, piece in enumerate(step)
            if piece.follows_step
        ]
        if pairs:
            rows, sources = torch.tensor(pairs).T.to(token_ids.device, non_blocking=True)
            token_ids.index_copy_(0, rows, self._last_choices.index_select(0, sources).int())


def _row(piece: Slice) -> Row:
    sequence = piece.sequence
    earlier_ids = sequence.token_ids[: piece.end - 1] if piece.sampling.has_penalty else ()
    return Row(piece.sampling, piece.next_position, len(sequence.job.prompt_ids), earlier_ids)
