"""Runs the decoder directly, so that a test chooses the batches and sees logits and KV."""

import torch

from phasesplit.core.events import Job
from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.execution.inputs import build_batch, slots_of
from phasesplit.engine.scheduling.sequence import ScheduledChunk, Sequence, inputs_of
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.formats import open_weights
from phasesplit.model.formats.on_load import quantize_on_load

MAX_PROMPTS = 32


class Forward:
    def __init__(
        self, model, kernels, blocks=128, quantization=None, kv_value_bytes=None, **decoder
    ):
        folder = source.locate(str(model))
        config = read_config(folder)
        weights = open_weights(str(model), folder)
        weights = quantize_on_load(weights, quantization) if quantization else weights
        self.kernels = kernels
        self.decoder = Decoder(config, weights, kernels, config.max_positions, **decoder)
        value_bytes = kv_value_bytes or kernels.dtype.itemsize
        self.layout = KvLayout(config.layer_specs(config.max_positions), value_bytes)
        self._groups = self.layout.rules().num_groups
        self._blocks = blocks * self._groups
        self.cache = kernels.new_cache(self.layout, self._blocks, 2 * MAX_PROMPTS)

    def run(self, prompts, chunk_tokens=10**6, on_layer_stored=lambda layer: None):
        """Return the logits and cached bytes of each prompt, computed together in chunks."""
        self._fill_with_nan()
        # Shuffled, so that a kernel which ignores the block table cannot pass.
        free = torch.randperm(self._blocks, generator=torch.Generator().manual_seed(0)).tolist()
        sequences = [
            Sequence(
                Job(0, prompt, [], SamplingParams(1)),
                [free.pop() for _ in range(blocks_for(len(prompt)) * self._groups)],
                self._groups,
            )
            for prompt in prompts
        ]
        logits = {sequence: [] for sequence in sequences}
        for number, start in enumerate(range(0, max(map(len, prompts)), chunk_tokens)):
            step = [
                self._chunk(each, index, number, start, min(start + chunk_tokens, each.length))
                for index, each in enumerate(sequences)
                if start < each.length
            ]
            batch = build_batch(self._inputs(step), self.cache.page_strides).map(torch.from_numpy)
            every_row = torch.arange(len(batch.token_ids), dtype=torch.int32)
            from_torch = self.kernels.from_torch
            hidden = self.decoder.hidden_states(batch.map(from_torch), self.cache, on_layer_stored)
            rows = self.decoder.logits(hidden, from_torch(every_row)).float().cpu()
            for chunk, own in zip(step, rows.split([p.end - p.start for p in step]), strict=True):
                logits[chunk.sequence].append(own)
        return [(torch.cat(logits[sequence]), self._kv(sequence)) for sequence in sequences]

    def logits(self, prompt, chunk_tokens=10**6):
        return self.run([prompt], chunk_tokens)[0][0]

    @staticmethod
    def _chunk(sequence, index, number, start, end):
        """A prefill chunk that samples. Every second one writes its state to another slot."""
        source, sequence.state_slot = sequence.state_slot, 2 * index + (number + 1) // 2 % 2
        return ScheduledChunk(
            sequence, start, end, True, True, False, (source, sequence.state_slot)
        )

    def _inputs(self, step):
        """As in a worker, a chunk's table lacks the blocks that have left their windows."""
        inputs = inputs_of(step)
        for chunk in inputs:
            for group in range(self._groups):
                for index in range(self.layout.rules().first_block(group, chunk.start)):
                    chunk.blocks[index * self._groups + group] = NO_BLOCK
        return inputs

    def _fill_with_nan(self):
        for state in self.cache.states.values():
            state.fill_(torch.nan)
        for group, stride in enumerate(self.cache.page_strides):
            self._copy(group, slots_of(range(self._blocks), [stride]), store=True)

    def _kv(self, sequence):
        strides, parts = self.cache.page_strides, []
        for group in range(self._groups):
            slots = slots_of(sequence.blocks, strides, group)[: sequence.length]
            parts.append(self._copy(group, slots, store=False))
        parts += [
            state[sequence.state_slot].view(torch.uint8) for state in self.cache.states.values()
        ]
        return torch.cat(parts).cpu()

    def _copy(self, group, slots, store):
        layers, row_bytes = self.layout.groups[group].layers, self.layout.groups[group].row_bytes
        device = self.kernels.device
        rows = torch.full(
            (len(layers) * len(slots) * row_bytes,), 0xFF, dtype=torch.uint8, device=device
        )
        self.cache.copy(layers, torch.from_numpy(slots).to(device), rows, store)
        return rows
