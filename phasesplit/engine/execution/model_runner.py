"""Runs steps on the model. Launching and collecting are apart, so that host work can overlap."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from phasesplit.core.sampling import SampledToken
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.cuda_graphs import DECODE_SIZES, StepGraphs
from phasesplit.engine.execution.inputs import build_batch, tiles_in
from phasesplit.engine.execution.prompt_logprobs import score
from phasesplit.engine.execution.runtime import OnLayersStored, upload
from phasesplit.engine.execution.sampler import SamplerOutput, SamplingRow
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, Step
from phasesplit.kernels.interface import KvShape
from phasesplit.model.decoder import Decoder

PromptScores = list[tuple[Sequence, torch.Tensor]]


@dataclass(frozen=True)
class ForwardPass:
    """A step whose forward pass is queued on the device, and whose sampling is not."""

    hidden: Any
    token_ids: torch.Tensor
    last_rows: list[int]
    """For each slice, the row of its last token."""
    scores: PromptScores


@dataclass(frozen=True)
class Launched:
    step: Step
    rows: list[SamplingRow]
    choices: SamplerOutput
    """On the host, and valid once `done` is."""
    scores: PromptScores
    done: Future[None]

    def collect(self) -> list[SampledToken]:
        self.done.result()
        for sequence, rows in self.scores:
            sequence.prompt_scores += rows.numpy().tobytes()
        return self.choices.read(self.rows)


class ModelRunner:
    def __init__(
        self, decoder: Decoder[Any, Any, Any], backend: Backend, shape: KvShape, blocks: int
    ) -> None:
        self.decoder = decoder
        self.kernels, self.runtime, self._sampler = backend
        self.cache = self.kernels.new_cache(shape, blocks + 1)
        self.graphs: StepGraphs | None = None
        self._spare_block = blocks
        self._last_choices = torch.empty(0)
        self._last_row_of: dict[Sequence, int] = {}

    def capture_graphs(self, step_tokens: int) -> None:
        self.graphs = StepGraphs(
            self.decoder, self.cache, self.runtime, self._spare_block, step_tokens
        )
        # The output head is outside the graphs, and cuBLAS loads a kernel at its first use.
        hidden = torch.zeros(
            1, self.decoder.config.hidden_size, dtype=self.kernels.activation_dtype
        )
        for rows in DECODE_SIZES:
            self._logits(self.kernels.from_torch(hidden), [0] * rows)

    def launch(self, step: Step, on_layers_stored: OnLayersStored) -> Launched:
        """Queue a step on the device, without waiting for it or for the step before."""
        return self._launch(step, lambda: self._forward(step, on_layers_stored))

    def launch_forward(
        self, step: Step, on_layers_stored: OnLayersStored
    ) -> tuple[ForwardPass, Future[None]]:
        """The first half of `launch`, for a step whose grammar masks are not known yet."""
        passes: list[ForwardPass] = []
        done = self.runtime.compute.submit(
            lambda: passes.append(self._forward(step, on_layers_stored))
        )
        return passes[0], done

    def launch_sampling(self, step: Step, forward: ForwardPass) -> Launched:
        """The second half of `launch`. Some of the step's slices may no longer sample."""
        return self._launch(step, lambda: forward)

    def _launch(self, step: Step, run_forward: Callable[[], ForwardPass]) -> Launched:
        sampling = [index for index, chunk in enumerate(step) if chunk.samples]
        rows = [_row(step[index]) for index in sampling]
        results: list[tuple[SamplerOutput, PromptScores]] = []

        def compute() -> None:
            forward, where = run_forward(), self.runtime.sampling_device
            last_rows = [forward.last_rows[index] for index in sampling]
            on_device = upload(np.array(last_rows, np.int32), self.runtime.device)

            def logits_of(span: slice) -> torch.Tensor:
                chosen = self.kernels.from_torch(on_device[span])
                return self.decoder.logits(forward.hidden, chosen).to(where)

            last_ids = forward.token_ids.index_select(0, on_device).to(where)
            choices = self._sampler(logits_of, rows, last_ids)
            self._last_choices = choices.token_ids
            self._last_row_of = {step[index].sequence: row for row, index in enumerate(sampling)}
            results.append((choices.start_download(), forward.scores))

        done = self.runtime.compute.submit(compute)
        return Launched(step, rows, *results[0], done)

    def _forward(self, step: Step, on_layers_stored: OnLayersStored) -> ForwardPass:
        arrays, image_rows = build_batch(step), _take_image_rows(step)
        if self.graphs and not image_rows and (shape := self.graphs.shape_for(arrays)):
            token_ids = self.graphs.load(arrays, shape)
            self._fill_in_last_tokens(step, token_ids)
            hidden = self.graphs.replay(shape, on_layers_stored)
        else:
            batch = arrays.map(lambda array: upload(array, self.runtime.device))
            token_ids = batch.token_ids
            self._fill_in_last_tokens(step, token_ids)
            hidden = self.decoder.hidden_states(
                batch.map(self.kernels.from_torch), self.cache, on_layers_stored, image_rows
            )
        query_starts = arrays.query_starts.tolist()
        scores = [
            (chunk.sequence, group)
            for chunk, first_row in zip(step, query_starts, strict=False)
            if chunk.sampling.prompt_logprobs is not None
            for group in score(chunk, first_row, lambda rows: self._logits(hidden, list(rows)))
        ]
        return ForwardPass(hidden, token_ids, [start - 1 for start in query_starts[1:]], scores)

    def _logits(self, hidden: Any, rows: list[int]) -> torch.Tensor:
        chosen = upload(np.array(rows, np.int32), self.runtime.device)
        return self.decoder.logits(hidden, self.kernels.from_torch(chosen))

    def _fill_in_last_tokens(self, step: Step, token_ids: torch.Tensor) -> None:
        # Slices of one token come first in a step, so a slice's index is also its row.
        rows = [row for row, chunk in enumerate(step) if chunk.follows_step]
        if rows:
            sources = [self._last_row_of[step[row].sequence] for row in rows]
            to, from_ = upload(np.array([rows, sources], np.int64), token_ids.device)
            token_ids.index_copy_(0, to, self._last_choices.index_select(0, from_).int())


def _take_image_rows(step: Step) -> list[tuple[int, torch.Tensor]]:
    taken = []
    for chunk, tile, first_row in tiles_in(step):
        embeddings, span = chunk.sequence.embeddings, tile.span
        rows = embeddings.pop(tile) if chunk.end >= span.stop else embeddings[tile]
        taken.append((first_row, rows[max(0, chunk.start - span.start) : chunk.end - span.start]))
    return taken


def _row(chunk: ScheduledChunk) -> SamplingRow:
    sequence, job = chunk.sequence, chunk.sequence.job
    return SamplingRow(
        job.sampling,
        chunk.next_position,
        len(job.prompt_ids),
        sequence.token_ids,
        sequence.token_mask,
        sequence.serial_number,
    )
