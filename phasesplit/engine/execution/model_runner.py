"""Runs one step on the model: the forward pass, and then sampling.

Launching a step and reading its result are separate, so that the host can prepare the next step
while a GPU runs this one. With tensor parallelism, rank 0's runner has every follower's runner make
the same forward pass and compute the same logits. Only rank 0 samples.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch

from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sharding import split_evenly
from phasesplit.core.step_io import ChunkInput, SamplingRow, StepOutput
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.cuda_graphs import DECODE_SIZES, StepGraphs
from phasesplit.engine.execution.inputs import build_batch, image_rows
from phasesplit.engine.execution.prompt_logprobs import score_prompt
from phasesplit.engine.execution.runtime import OnLayersStored, upload
from phasesplit.engine.execution.sampler import SamplerOutput
from phasesplit.engine.parallel.followers import Followers
from phasesplit.model.decoder import Decoder

Chunks = Sequence[ChunkInput]
PromptScores = dict[int, list[torch.Tensor]]
"""By the chunk's index."""


class ForwardPass(NamedTuple):
    """A forward pass that is queued on the device, and has not been sampled from."""

    hidden: Any
    token_ids: torch.Tensor
    end_rows: list[int]
    """The row after each chunk's last token."""
    scores: PromptScores


class PendingStep(NamedTuple):
    """A step that is queued on the device. Its tensors are on the host, and valid once `done`."""

    rows: list[SamplingRow]
    sampled: SamplerOutput
    scores: PromptScores
    done: Future[None]

    def result(self) -> StepOutput:
        self.done.result()
        scores = {index: torch.cat(rows).numpy().tobytes() for index, rows in self.scores.items()}
        return StepOutput(self.sampled.read(self.rows), scores)


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder[Any, Any, Any],
        backend: Backend,
        layout: KvLayout,
        blocks: int,
        state_slots: int = 0,
        followers: Followers | None = None,
    ) -> None:
        self.followers = followers or Followers()
        self.followers.ask("new_runner", blocks, state_slots)
        self.decoder = decoder
        self.kernels, self.runtime, self._sampler = backend
        self.cache = self.kernels.new_cache(layout, blocks + 1, state_slots)
        self.graphs: StepGraphs | None = None
        self._pad_block = blocks
        self._last_sampled_ids = torch.empty(0)
        """The previous step's tokens, on the device."""
        self._last_row_of: dict[int, int] = {}
        """Each sequence's row in `_last_sampled_ids`, by its id."""
        self._threads = 0

    def use_threads(self, threads: int) -> None:
        """Set each rank's CPU threads. Followers adopt a change at their next step."""
        self.kernels.use_threads(threads)
        if threads != self._threads:
            self._threads = threads
            self.followers.tell("use_threads", threads)

    def capture_graphs(self, step_tokens: int) -> None:
        self.followers.tell("capture_graphs", step_tokens)
        decoder, dtype = self.decoder, self.kernels.activation_dtype
        self.graphs = StepGraphs(decoder, self.cache, self.runtime, self._pad_block, step_tokens)
        # Warm up the LM head, which is outside the graphs. cuBLAS loads a kernel at its first use.
        hidden = torch.zeros(1, decoder.config.hidden_size, dtype=dtype)
        for rows in DECODE_SIZES:
            self._own_logits(self.kernels.from_torch(hidden), [0] * rows)

    def launch(self, chunks: Chunks, on_layers_stored: OnLayersStored) -> PendingStep:
        """Queue a step on the device, without waiting for it or for the previous step."""
        return self._launch(chunks, lambda: self._forward(chunks, on_layers_stored))

    def launch_forward(
        self, chunks: Chunks, on_layers_stored: OnLayersStored
    ) -> tuple[ForwardPass, Future[None]]:
        """The first half of `launch`, for a step whose grammar masks are not known yet."""
        passes: list[ForwardPass] = []
        submit = self.runtime.compute.submit
        done = submit(lambda: passes.append(self._forward(chunks, on_layers_stored)))
        return passes[0], done

    def launch_sampling(self, chunks: Chunks, forward: ForwardPass) -> PendingStep:
        """The second half of `launch`. Some of the chunks may no longer sample."""
        return self._launch(chunks, lambda: forward)

    def _launch(self, chunks: Chunks, run_forward: Callable[[], ForwardPass]) -> PendingStep:
        rows = [row for chunk in chunks for row in chunk.sampling_rows]
        results: list[tuple[SamplerOutput, PromptScores]] = []

        def compute() -> None:
            forward, sampling_device = run_forward(), self.runtime.sampling_device
            ends = zip(chunks, forward.end_rows, strict=True)
            last_rows = [row for c, end in ends for row in range(end - len(c.sampling_rows), end)]
            on_device = upload(np.array(last_rows, np.int32), self.runtime.device)

            def logits_of(span: slice) -> torch.Tensor:
                self.followers.tell("logits", last_rows[span])
                chosen = self.kernels.from_torch(on_device[span])
                return self.decoder.logits(forward.hidden, chosen).to(sampling_device)

            last_ids = forward.token_ids.index_select(0, on_device).to(sampling_device)
            sampled = self._sampler(logits_of, rows, last_ids)
            self._last_sampled_ids = sampled.token_ids
            self._last_row_of = {row.sequence_id: index for index, row in enumerate(rows)}
            results.append((sampled.start_download(), forward.scores))

        done = self.runtime.compute.submit(compute)
        return PendingStep(rows, *results[0], done)

    def _forward(self, chunks: Chunks, on_layers_stored: OnLayersStored) -> ForwardPass:
        if self.followers:
            self.followers.tell("forward", [_for_followers(chunk) for chunk in chunks])
        arrays = build_batch(chunks, self.cache.page_strides)
        images = [(first_row, rows) for _, first_row, rows in image_rows(chunks)]
        if self.graphs and not images and (shape := self.graphs.shape_for(arrays)):
            token_ids = self.graphs.load(arrays, shape)
            self._fill_in_last_tokens(chunks, token_ids)
            hidden = self.graphs.replay(shape, on_layers_stored)
        else:
            batch = arrays.map(lambda array: upload(array, self.runtime.device))
            token_ids = batch.token_ids
            self._fill_in_last_tokens(chunks, token_ids)
            native = batch.map(self.kernels.from_torch)
            hidden = self.decoder.hidden_states(native, self.cache, on_layers_stored, images)
        starts = arrays.query_starts.tolist()
        scores = {
            index: score_prompt(chunk, starts[index], lambda rows: self.logits(hidden, rows))
            for index, chunk in enumerate(chunks)
            if chunk.scored_ids
        }
        return ForwardPass(hidden, token_ids, starts[1:], scores)

    def logits(self, hidden: Any, rows: Sequence[int]) -> torch.Tensor:
        """`hidden` must be from the last forward pass."""
        self.followers.tell("logits", rows)
        return self._own_logits(hidden, rows)

    def _own_logits(self, hidden: Any, rows: Sequence[int]) -> torch.Tensor:
        chosen = upload(np.array(rows, np.int32), self.runtime.device)
        return self.decoder.logits(hidden, self.kernels.from_torch(chosen))

    def _fill_in_last_tokens(self, chunks: Chunks, token_ids: torch.Tensor) -> None:
        """Copy input tokens from the previous step's output, without leaving the device."""
        # These chunks are among the first, which have one token each, so an index is also a row.
        if not (rows := [row for row, chunk in enumerate(chunks) if not chunk.token_ids]):
            return
        if self.decoder.shard.rank == 0:
            sources = [self._last_row_of[chunks[row].sequence_id] for row in rows]
            to, from_ = upload(np.array([rows, sources], np.int64), token_ids.device)
            token_ids.index_copy_(0, to, self._last_sampled_ids.index_select(0, from_).int())
        if collectives := self.decoder.collectives:
            # Each rank gives one column, and all take rank 0's.
            columns = split_evenly(collectives.shard.degree, collectives.shard.degree)
            gathered = collectives.all_gather(self.kernels.from_torch(token_ids[:, None]), columns)
            token_ids.copy_(self.kernels.to_torch(gathered)[:, 0])


def _for_followers(chunk: ChunkInput) -> ChunkInput:
    """Leave out what only sampling needs."""
    images = [(tile, embeddings.to("cpu", copy=True)) for tile, embeddings in chunk.images]
    return chunk._replace(sampling_rows=(), scored_ids=(), images=images)
