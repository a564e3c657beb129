"""Runs the decoder directly, so that a test chooses the batches and sees logits and KV."""

import torch

from phasesplit.core.blocks import blocks_for
from phasesplit.core.events import Job
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.execution.inputs import build_batch, slots_of
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, inputs_of
from phasesplit.kernels.interface import KvShape
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.weights import FileWeights


class Forward:
    def __init__(self, model, kernels, blocks=128):
        folder = source.locate(str(model))
        config = read_config(folder)
        weights = FileWeights(source.fetch_weights(str(model), folder))
        self.kernels = kernels
        self.decoder = Decoder(config, weights, kernels, config.max_positions)
        self.shape = KvShape(config.layers, config.kv_heads, config.head_size, kernels.dtype)
        self.cache = kernels.new_cache(self.shape, blocks)
        self._blocks = blocks

    def run(self, prompts, chunk_tokens=10**6, on_layer_stored=lambda layer: None):
        """Return the logits and KV bytes of each prompt, computed together in chunks."""
        self._fill_with_nan()
        # Shuffled, so that a kernel which ignores the block table cannot pass.
        free = torch.randperm(self._blocks, generator=torch.Generator().manual_seed(0)).tolist()
        sequences = [
            Sequence(
                Job(0, prompt, [], SamplingParams(1)),
                [free.pop() for _ in range(blocks_for(len(prompt)))],
            )
            for prompt in prompts
        ]
        logits = {sequence: [] for sequence in sequences}
        flags = (True, True, False)  # A prefill that samples.
        for start in range(0, max(map(len, prompts)), chunk_tokens):
            step = [
                ScheduledChunk(each, start, min(start + chunk_tokens, each.length), *flags)
                for each in sequences
                if start < each.length
            ]
            batch = build_batch(inputs_of(step)).map(torch.from_numpy)
            every_row = torch.arange(len(batch.token_ids), dtype=torch.int32)
            from_torch = self.kernels.from_torch
            hidden = self.decoder.hidden_states(batch.map(from_torch), self.cache, on_layer_stored)
            rows = self.decoder.logits(hidden, from_torch(every_row)).float().cpu()
            for chunk, own in zip(step, rows.split([p.end - p.start for p in step]), strict=True):
                logits[chunk.sequence].append(own)
        return [(torch.cat(logits[sequence]), self._kv(sequence)) for sequence in sequences]

    def logits(self, prompt, chunk_tokens=10**6):
        return self.run([prompt], chunk_tokens)[0][0]

    def _fill_with_nan(self):
        slots = torch.arange(self._blocks * 16, dtype=torch.int32, device=self.kernels.device)
        self.cache.scatter(range(self.shape.layers), slots, self._rows(len(slots)).fill_(0xFF))

    def _kv(self, sequence):
        slots = torch.from_numpy(slots_of(sequence.blocks)[: sequence.length])
        rows = self._rows(sequence.length)
        self.cache.gather(range(self.shape.layers), slots.to(self.kernels.device), rows)
        return rows.cpu()

    def _rows(self, tokens):
        size = self.shape.layers * tokens * self.shape.row_bytes
        return torch.empty(size, dtype=torch.uint8, device=self.kernels.device)
