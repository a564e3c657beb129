"""Estimates a step's time from the bytes that it reads, its arithmetic and its all-reduces."""

import operator
from collections import Counter
from typing import NamedTuple

from phasesplit.core.kv.kv_layout import StateSpec
from phasesplit.core.step_cost import StepCostModel, StepWork
from phasesplit.engine.settings import EngineSettings, KvCacheDtype
from phasesplit.model.config import ModelConfig
from phasesplit.model.layer_config import ExpertsConfig
from phasesplit_app.planner.step_times import StepTimes
from phasesplit_app.planner.timings.gpus import Gpu

_VALUE_BYTES = 2
_HOST_STEP_S, _HOST_SEQUENCE_S = 6.4e-4, 2.3e-5
"""The worker's own time for a step, which a GPU cannot beat. From `make bench-cuda`."""
_TYPICAL_BATCH, _TYPICAL_CONTEXT_TOKENS = 32, 1024
_STATE_FLOPS = 6
"""For each value of a recurrent state and each token: to decay it, to update it and to read it."""


class Efficiencies(NamedTuple):
    """How close a real engine comes to a data sheet."""

    memory: float
    compute: float
    all_reduce: float
    layer_s: float
    """The fixed time of a layer: kernel launches, small kernels and the all-reduces' latency."""

    @property
    def coefficients(self) -> tuple[float, ...]:
        """The factors on the terms of `Roofline.ideal`."""
        return 1 / self.memory, 1 / self.compute, 1 / self.all_reduce, self.layer_s


FITTED = Efficiencies(memory=0.9, compute=0.7, all_reduce=0.2, layer_s=3.1e-4)
"""From `python -m benchmarks.estimates`, on both models of Splitwise's timings."""


class Roofline(StepTimes):
    """The times are added, and not overlapped, which is how the measured engine behaved."""

    max_decode_batch = 64
    """The largest batch among the timings that the efficiencies were fitted to."""

    def __init__(
        self,
        config: ModelConfig,
        settings: EngineSettings,
        gpu: Gpu,
        efficiencies: Efficiencies = FITTED,
    ) -> None:
        """Every size below is one rank's."""
        self._gpu, self._coefficients, self._layers = gpu, efficiencies.coefficients, config.layers
        self.max_prefill_tokens = config.max_positions
        degree, hidden = settings.tensor_parallel, config.hidden_size
        output_head = config.vocab_size * hidden
        in_layers = config.active_parameters - output_head * (2 - config.tied_embeddings)
        self._token_flops, self._logit_flops = 2 * in_layers / degree, 2 * output_head / degree
        # A ring all-reduce sends nearly twice its size, and each layer has two.
        sent_values = 2 * config.layers * hidden * 2 * (degree - 1) / degree
        self._all_reduce_bytes = sent_values * _VALUE_BYTES
        self._count_weights(config, settings, in_layers, output_head)
        self._count_cache(config, settings)

    def _count_weights(
        self, config: ModelConfig, settings: EngineSettings, in_layers: int, output_head: int
    ) -> None:
        # A quantized checkpoint has some weights in 16 bits, and the rest in its own format.
        stored, degree = config.checkpoint_quantization, settings.tensor_parallel
        expert_bytes = layer_bytes = head_bytes = settings.weights_bytes(config) / config.parameters
        if stored and config.quantized_parameters < config.parameters:
            expert_bytes, head_bytes = stored.bits_per_weight / 8, _VALUE_BYTES
            layer_bytes = _VALUE_BYTES if stored.experts_only else expert_bytes
        blocks = (b for layer in config.layer_configs for b in (layer.mlp, layer.parallel_experts))
        self._experts: list[tuple[float, float]] = []
        """For each kind of MoE block: the share of experts that a token skips, and their bytes."""
        for block, count in Counter(b for b in blocks if isinstance(b, ExpertsConfig)).items():
            one_expert = count * 3 * block.intermediate_size * config.hidden_size
            in_layers -= block.top_k * one_expert
            all_bytes = block.experts * one_expert * expert_bytes / degree
            self._experts.append((1 - block.top_k / block.experts, all_bytes))
        self._dense_bytes = (in_layers * layer_bytes + output_head * head_bytes) / degree

    def _count_cache(self, config: ModelConfig, settings: EngineSettings) -> None:
        degree = settings.tensor_parallel
        value_bytes = 1 if settings.kv_cache_dtype == KvCacheDtype.FP8 else _VALUE_BYTES
        self._attention: dict[int, tuple[float, float]] = {}
        """By window: the KV bytes of one token, and the flops of one (query, key) pair."""
        for layer in config.attention_configs:
            window = layer.window or config.max_positions
            kv_bytes, flops = self._attention.get(window, (0, 0))
            # With fewer KV heads than ranks, each rank still reads a whole one.
            kv_bytes += 2 * -(-layer.kv_heads // degree) * layer.head_size * value_bytes
            self._attention[window] = kv_bytes, flops + 4 * layer.heads * layer.head_size / degree
        states = (s for s in config.layer_specs(config.max_positions) if isinstance(s, StateSpec))
        floats = sum(each.heads * sum(each.section_sizes) for each in states) / degree
        self._state_bytes = 2 * 4 * floats  # It is read and written, in float32.
        self._token_flops += _STATE_FLOPS * floats

    def ideal(self, work: StepWork) -> tuple[float, float, float, int]:
        """The seconds of reading, arithmetic and all-reduces at peak rates, and the layers."""
        _, prefill_tokens, prefill_pairs, decodes, context_tokens = work
        tokens, sequences = prefill_tokens + decodes, decodes + bool(prefill_tokens)
        read_bytes = self._dense_bytes + sequences * self._state_bytes
        for skipped_share, all_bytes in self._experts:  # Tokens choose experts uniformly.
            read_bytes += all_bytes * (1 - skipped_share**tokens)
        flops = tokens * self._token_flops + sequences * self._logit_flops
        for window, (kv_bytes, pair_flops) in self._attention.items():
            # A step gives only its sequences' total context, so the window limits their mean.
            keys = min(context_tokens, decodes * window)
            pairs = min(prefill_pairs, prefill_tokens * window)
            read_bytes += kv_bytes * (keys + pairs / (prefill_tokens or 1))
            flops += pair_flops * (keys + pairs)
        gpu = self._gpu
        all_reduce_s = tokens * self._all_reduce_bytes / gpu.peer_bytes_per_s
        return read_bytes / gpu.memory_bytes_per_s, flops / gpu.flops, all_reduce_s, self._layers

    def step_s(self, work: StepWork) -> float:
        device_s: float = sum(map(operator.mul, self.ideal(work), self._coefficients))
        return max(device_s, _HOST_STEP_S + _HOST_SEQUENCE_S * work.num_decodes)

    def cost_model(self, step_tokens: int) -> StepCostModel:
        batch, context = _TYPICAL_BATCH, _TYPICAL_CONTEXT_TOKENS
        step_s, batch_s = self.decode_s(1, 0), self.decode_s(batch, 0)
        chunk_s = self.step_s(StepWork(1, step_tokens, 0, 0, 0))
        pairs = step_tokens * context
        slopes_s = (
            (chunk_s - step_s) / step_tokens,
            (self.step_s(StepWork(1, step_tokens, pairs, 0, 0)) - chunk_s) / pairs,
            (batch_s - step_s) / (batch - 1),
            (self.decode_s(batch, context) - batch_s) / (batch * context),
        )
        return StepCostModel(step_s, *(max(each, 1e-15) for each in slopes_s))
