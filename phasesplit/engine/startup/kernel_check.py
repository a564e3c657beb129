"""Compares a back end's kernels with the reference, on the real device and the model's shapes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from phasesplit.core.activations import Activation
from phasesplit.core.errors import StartupError
from phasesplit.core.images import Tile
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.inputs import build_batch, slots_of
from phasesplit.engine.execution.runtime import upload
from phasesplit.kernels.fp8 import decode_fp8, encode_fp8
from phasesplit.kernels.interface import DeltaNet, Experts, Kernels
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import ModelConfig
from phasesplit.model.layer_config import (
    AttentionConfig,
    DeltaNetConfig,
    ExpertsConfig,
    MlpConfig,
    PerLayerInputConfig,
)
from phasesplit.model.layers.attention import rope_table

Results = Iterator[tuple[str, torch.Tensor]]
"""(kernel's name, its output)"""

# The (cached, new) tokens of each sequence: two that decode, a prompt, and a later chunk of one.
# The longer contexts have two of the CPU's attention segments.
SPANS = ((16, 1), (278, 1), (0, 17), (134, 131))
GPU_SPANS = (SPANS, ((2500, 1), (3, 1), (2100, 9)))
"""A GPU is also checked on long contexts, which are split and fill its pipelines."""
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def check_kernels(
    kernels: Kernels[Any, Any, Any],
    config: ModelConfig,
    spans: tuple[tuple[int, int], ...] = SPANS,
    fp8_kv: bool = False,
) -> None:
    compare_with_reference(kernels, lambda each: kernel_results(each, config, spans, fp8_kv))


def compare_with_reference(
    kernels: Kernels[Any, Any, Any], results_of: Callable[[Kernels[Any, Any, Any]], Results]
) -> None:
    results = map(results_of, (kernels, ReferenceKernels(torch.device("cpu"), torch.float32)))
    for (name, actual), (_, expected) in zip(*results, strict=True):
        # By row, so that a single wrong token cannot hide among the right ones.
        # A row of real weights may be zero, or too small for float16.
        sizes = expected.norm(dim=1)
        sizes = sizes.clamp(min=max(sizes.median().item() / 100, 1e-20))
        errors = (actual.cpu().float() - expected).norm(dim=1) / sizes
        limit = _TOLERANCES[kernels.dtype]
        if not (error := errors.max().item()) <= limit:
            raise StartupError(
                f"The {name} kernel is wrong on {kernels.device}: its relative error against the "
                f"reference is {error:.2g}, and the limit is {limit:g}. "
                "Please report this. Until then, use --kernels reference."
            )


def kernel_results(
    kernels: Kernels[Any, Any, Any],
    config: ModelConfig,
    spans: tuple[tuple[int, int], ...],
    fp8_kv: bool = False,
) -> Results:
    """Run every kernel that the model uses, once for each distinct block."""
    inputs = _Inputs(kernels, config, spans)
    yield from _shared_results(inputs)
    for attention in dict.fromkeys(layer.attention for layer in config.layer_configs):
        if isinstance(attention, DeltaNetConfig):
            yield from _delta_net_results(inputs, attention)
        else:
            yield from _attention_results(inputs, attention, fp8_kv)
    mlps = (mlp for layer in config.layer_configs for mlp in (layer.mlp, layer.parallel_experts))
    for mlp in dict.fromkeys(filter(None, mlps)):
        yield from _mlp_results(inputs, mlp)
    if config.per_layer_input:
        yield from _per_layer_input_results(inputs, config.per_layer_input)


class _Inputs:
    """A batch and random arrays, which are the same for every back end."""

    def __init__(
        self,
        kernels: Kernels[Any, Any, Any],
        config: ModelConfig,
        spans: tuple[tuple[int, int], ...],
    ) -> None:
        self.kernels, self.config = kernels, config
        self.generator = torch.Generator().manual_seed(0)
        self.blocks = sum(blocks_for(cached + new) for cached, new in spans)
        free = torch.randperm(self.blocks, generator=self.generator).tolist()
        self.step = []
        for index, (cached, new) in enumerate(spans):
            own = [free.pop() for _ in range(blocks_for(cached + new))]
            image = Tile(b"", 0, range(cached + new // 2, cached + new - 1), bidirectional=True)
            has_image = config.vision and config.vision.bidirectional and new > 2
            images = [(image, torch.empty(0))] if has_image else []
            chunk = ChunkInput(cached, cached + new, [0] * new, own, images=images)
            # Each sequence has two state slots, and every second one moves from one to the other.
            source = 2 * index + index % 2 if cached else NO_BLOCK
            self.step.append(chunk._replace(state_slots=(source, 2 * index)))
        self.arrays = build_batch(self.step)
        self.batch = self.arrays.map(lambda each: kernels.from_torch(upload(each, kernels.device)))
        self.tokens = len(self.arrays.token_ids)

    def random(self, *shape: int) -> torch.Tensor:
        # Every dtype holds these values exactly.
        return torch.randint(-64, 65, shape, generator=self.generator, dtype=torch.int8) / 32

    def as_activations(self, values: torch.Tensor) -> Any:
        return self.kernels.from_torch(values.to(self.kernels.activation_dtype))

    def activations(self, width: int) -> Any:
        return self.as_activations(self.random(self.tokens, width))


def _shared_results(inputs: _Inputs) -> Results:
    kernels, config, activations = inputs.kernels, inputs.config, inputs.activations
    hidden, eps, to_torch = config.hidden_size, config.norm_eps, kernels.to_torch
    weight = inputs.random(80, hidden)
    x = activations(hidden)
    yield "matrix product", to_torch(kernels.linear(x, kernels.pack(weight, None)))
    gain = kernels.from_torch(inputs.random(hidden))
    normed, total = kernels.add_norm(activations(hidden), activations(hidden), gain, eps)
    yield "norm", to_torch(normed)
    yield "residual", to_torch(total)
    if config.vision:
        rows = activations(hidden), activations(hidden)
        bias = kernels.from_torch(inputs.random(hidden))
        yield "layer norm", to_torch(kernels.add_layer_norm(*rows, gain, bias, eps)[0])
        activated = kernels.activate(activations(hidden), Activation.GELU_TANH)
        yield "ungated activation", to_torch(activated)
    if config.output_norms:
        gains = kernels.from_torch(inputs.random(1, hidden))
        yield "output norm", to_torch(kernels.norm_slices(activations(hidden), gains, eps))
    if config.layer_scalars:
        yield "sum", to_torch(kernels.add(activations(hidden), activations(hidden), 0.75))
    if cap := config.logit_soft_cap:
        logits = inputs.as_activations(16 * inputs.random(inputs.tokens, 3000))
        yield "soft cap", to_torch(kernels.soft_cap(logits, cap))


def _per_layer_input_results(inputs: _Inputs, config: PerLayerInputConfig) -> Results:
    kernels, activations, to_torch = inputs.kernels, inputs.activations, inputs.kernels.to_torch
    layers, size = inputs.config.layers, config.size
    gains, width = kernels.from_torch(inputs.random(layers, size)), layers * size
    yield "per-layer norm", to_torch(kernels.norm_slices(activations(width), gains, 1e-3))
    yield "per-layer sum", to_torch(kernels.add(activations(width), activations(width), 0.75))
    gates, x = activations(size), activations(width)
    yield (
        "per-layer gate",
        to_torch(kernels.gate_columns(gates, config.activation, x, width - size)),
    )


def _attention_results(inputs: _Inputs, config: AttentionConfig, fp8_kv: bool) -> Results:
    kernels, batch, step, random = inputs.kernels, inputs.batch, inputs.step, inputs.random
    device, to_torch, size = kernels.device, kernels.to_torch, config.head_size
    query_width, kv_width = config.heads * size, 2 * config.kv_heads * size
    own_kv_heads = config.kv_heads if config.kv_projections else 0
    qkv_width, positions = query_width + 2 * own_kv_heads * size, max(chunk.end for chunk in step)
    if config.qk_norm:
        normed_heads = config.heads + own_kv_heads * (1 + config.value_norm)
        gains = kernels.from_torch(random(normed_heads, size))
        normed = kernels.norm_slices(inputs.activations(qkv_width), gains, inputs.config.norm_eps)
        yield "head norm", to_torch(normed)
    if config.score_scale or config.rope.query_scale_beta:
        scales = kernels.from_torch(random(positions) + 3)  # A row of zeros has no relative error.
        scaled = kernels.scale_queries(inputs.activations(qkv_width), query_width, scales, batch)
        yield "query scale", to_torch(scaled)

    layout = KvLayout([KvSpec(config.kv_heads, size)], 1 if fp8_kv else kernels.dtype.itemsize)
    cache = kernels.new_cache(layout, inputs.blocks)
    stored = torch.full((inputs.blocks * BLOCK_TOKENS, kv_width), torch.nan)
    for chunk in step:
        cached = chunk.start if own_kv_heads else chunk.end
        stored[slots_of(chunk.blocks)[:cached]] = random(cached, kv_width)
    stored = encode_fp8(stored).to(device) if fp8_kv else stored.to(device, kernels.dtype)
    every_slot = torch.arange(len(stored), dtype=torch.int32, device=device)
    cache.copy([0], every_slot, stored.view(-1).view(torch.uint8), store=True)
    angles = rope_table(config.rope, size, positions)
    # With FP8, a coarse table makes RoPE exact in float32, so that every back end rounds alike.
    rope = kernels.from_torch((angles * 32).round() / 32 if fp8_kv else angles)
    rotate = kernels.rotate_and_store if own_kv_heads else kernels.rotate_queries
    queries = rotate(inputs.activations(qkv_width), rope, batch, cache, 0)
    written, slots = stored[: inputs.tokens], upload(inputs.arrays.slots[0], device)
    cache.copy([0], slots, written.view(-1).view(torch.uint8), store=False)
    yield "RoPE and cache write", decode_fp8(written, torch.float32) if fp8_kv else written
    # Large enough to take a real share of the softmax from a long context.
    sinks = kernels.from_torch(random(config.heads) + 3) if config.sinks else None
    yield "attention", to_torch(kernels.attend(queries, batch, cache, 0, config.window, sinks))
    if config.output_gate:
        x, gates = inputs.activations(query_width), inputs.activations(query_width)
        yield "output gate", to_torch(kernels.sigmoid_gate(x, gates))


def _delta_net_results(inputs: _Inputs, config: DeltaNetConfig) -> Results:
    kernels, batch, random = inputs.kernels, inputs.batch, inputs.random
    from_torch, to_torch, activations = kernels.from_torch, kernels.to_torch, inputs.activations
    heads, channels = config.value_heads, config.conv_channels
    net = DeltaNet(
        config.key_heads,
        config.key_size,
        heads,
        config.value_size,
        config.activation,
        conv_weight=from_torch(random(config.conv_taps, channels)),
        decay_rates=from_torch(random(heads).abs() / 8),
        step_bias=from_torch(random(heads)),
    )
    spec, slots = config.cached(0), inputs.arrays.state_slots
    cache = kernels.new_cache(KvLayout([spec, KvSpec(1, 16)], 4), 1, 2 * len(slots))
    states = cache.states[0].fill_(torch.nan)
    for source in slots[slots[:, 0] >= 0, 0]:
        states[source] = random(states.shape[1])
    projected = activations(channels + 2 * heads)
    yield "convolution", to_torch(kernels.convolve(projected, net, batch, cache, 0))
    # The recurrence is stable only for keys with a length of about 1 or less.
    qkv = random(inputs.tokens, channels) / 2 ** ((config.key_size.bit_length() + 1) // 2)
    out = kernels.delta_rule(inputs.as_activations(qkv), projected, net, batch, cache, 0)
    yield "delta rule", to_torch(out)
    # With the source slots, which must not change.
    yield "recurrent state", states[sorted({int(slot) for slot in slots.flat if slot >= 0})]

    width = heads * config.value_size
    for x_width, *shape in (
        (channels, 2 * config.key_heads, config.key_size),
        (width, heads, config.value_size),
    ):
        normed = kernels.norm_slices(activations(x_width), from_torch(random(*shape)), 1e-6)
        yield "head norm", to_torch(normed)
    gated = kernels.gate_columns(activations(width), Activation.SILU, activations(width), 0)
    yield "output gate", to_torch(gated)


def _mlp_results(inputs: _Inputs, config: MlpConfig | ExpertsConfig) -> Results:
    # Large enough to reach a clamp, if the activation has one.
    gate_up = inputs.as_activations(4 * inputs.random(inputs.tokens, 2 * config.intermediate_size))
    yield "activation", inputs.kernels.to_torch(inputs.kernels.gate(gate_up, config.activation))
    if isinstance(config, ExpertsConfig):
        yield from _experts_results(inputs, config)
    if isinstance(config, ExpertsConfig) and config.shared_size:
        kernels, hidden = inputs.kernels, inputs.config.hidden_size
        yield from _mlp_results(inputs, MlpConfig(config.shared_size, config.activation))
        shared = kernels.sigmoid_gate(inputs.activations(hidden), inputs.activations(1))
        yield "shared expert", kernels.to_torch(kernels.add(inputs.activations(hidden), shared, 1))


def _experts_results(inputs: _Inputs, config: ExpertsConfig) -> Results:
    kernels, count, to_torch = inputs.kernels, config.experts, inputs.kernels.to_torch
    # Each token ranks the experts in a random order. The best ones have distinct logits in every
    # dtype, so all back ends must choose alike.
    ranks = torch.rand(inputs.tokens, count, generator=inputs.generator).argsort(1)
    logits = inputs.as_activations(-ranks.clamp(max=255) / 8)
    weights, ids = kernels.route(logits, config.top_k, config.renormalize)
    is_chosen = to_torch(ids)[..., None] == torch.arange(count, device=kernels.device)
    yield "routing", (is_chosen * to_torch(weights)[..., None]).sum(1)

    def matrix(outputs: int, depth: int) -> Any:
        bias = inputs.random(count, outputs) if config.bias else None
        return kernels.pack_experts(inputs.random(count, outputs, depth) / 64, bias)

    # A whole layer of experts can take gigabytes, so these are narrower. The sizes keep their
    # remainders, which decide how rows are padded and aligned.
    sizes = inputs.config.hidden_size, config.intermediate_size
    hidden, inner = (min(size, 128 + size % 64) for size in sizes)
    gate_up, down = matrix(2 * inner, hidden), matrix(hidden, inner)
    experts: Experts[Any, Any] = Experts(count, gate_up, down, config.activation)
    x = inputs.activations(hidden)
    yield "experts", to_torch(kernels.run_experts(x, weights, ids, experts))
