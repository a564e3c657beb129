"""Compares a back end's kernels with the reference, on the real device and the model's shapes."""

from collections.abc import Iterator
from typing import Any

import torch

from phasesplit.core.activations import Activation
from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.errors import StartupError
from phasesplit.core.images import Tile
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.inputs import build_batch, slots_of
from phasesplit.engine.execution.runtime import upload
from phasesplit.kernels.interface import Experts, Kernels, KvShape
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import ModelConfig
from phasesplit.model.layer_config import AttentionConfig, ExpertsConfig, MlpConfig
from phasesplit.model.layers.attention import rope_table

Results = Iterator[tuple[str, torch.Tensor]]
"""(kernel's name, its output)"""

# The (cached, new) tokens of each sequence: two that decode, a prompt, and a later chunk of one.
# The longer contexts have two of the CPU's attention segments.
SPANS = ((16, 1), (278, 1), (0, 17), (134, 131))
GPU_SPANS = (SPANS, ((2500, 1), (3, 1), (2100, 9)))
"""A GPU is also checked on long contexts, which are split and fill its pipelines."""
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
_QUANTIZED_EXPERTS_TOLERANCE = 4e-2
"""With int8, the activations between an expert's two products cannot be made exact."""


def check_kernels(
    kernels: Kernels[Any, Any, Any],
    config: ModelConfig,
    spans: tuple[tuple[int, int], ...] = SPANS,
) -> None:
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    results = (kernel_results(each, config, spans) for each in (kernels, reference))
    for (name, actual), (_, expected) in zip(*results, strict=True):
        # By row, so that a single wrong token cannot hide among the right ones.
        errors = (actual.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)
        is_rounded = kernels.quantized and name == "experts"
        limit = _QUANTIZED_EXPERTS_TOLERANCE if is_rounded else _TOLERANCES[kernels.dtype]
        if not (error := errors.max().item()) <= limit:
            raise StartupError(
                f"The {name} kernel is wrong on {kernels.device}: its relative error against the "
                f"reference is {error:.2g}, and the limit is {limit:g}. "
                "Please report this. Until then, use --kernels reference."
            )


def kernel_results(
    kernels: Kernels[Any, Any, Any], config: ModelConfig, spans: tuple[tuple[int, int], ...]
) -> Results:
    """Run every kernel that the model uses, once for each distinct block."""
    inputs = _Inputs(kernels, config, spans)
    yield from _shared_results(inputs)
    for attention in dict.fromkeys(layer.attention for layer in config.layer_configs):
        yield from _attention_results(inputs, attention)
    for mlp in dict.fromkeys(layer.mlp for layer in config.layer_configs):
        yield from _mlp_results(inputs, mlp)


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
        for cached, new in spans:
            own = [free.pop() for _ in range(blocks_for(cached + new))]
            image = Tile(b"", 0, range(cached + new // 2, cached + new - 1), bidirectional=True)
            has_image = config.vision and config.vision.bidirectional and new > 2
            images = [(image, torch.empty(0))] if has_image else []
            self.step.append(ChunkInput(cached, cached + new, [0] * new, own, images=images))
        self.arrays = build_batch(self.step)
        self.batch = self.arrays.map(lambda each: kernels.from_torch(upload(each, kernels.device)))
        self.tokens = len(self.arrays.token_ids)

    def random(self, *shape: int) -> torch.Tensor:
        # Every dtype holds these values exactly.
        return torch.randint(-64, 65, shape, generator=self.generator, dtype=torch.int8) / 32

    def random_factor(self, *shape: int) -> torch.Tensor:
        """An operand of a matrix product. Its maximum makes int8 exact too."""
        values = self.random(*shape)
        values[..., ::16] = 127 / 32
        return values

    def as_activations(self, values: torch.Tensor) -> Any:
        return self.kernels.from_torch(values.to(self.kernels.activation_dtype))

    def activations(self, width: int) -> Any:
        return self.as_activations(self.random(self.tokens, width))


def _shared_results(inputs: _Inputs) -> Results:
    kernels, config, activations = inputs.kernels, inputs.config, inputs.activations
    hidden, eps, to_torch = config.hidden_size, config.norm_eps, kernels.to_torch
    weight = inputs.random_factor(80, hidden)
    weight /= 2 ** ((torch.arange(80)[:, None] + torch.arange(hidden) // 64) % 3)  # Varied scales.
    x = inputs.as_activations(inputs.random_factor(inputs.tokens, hidden))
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


def _attention_results(inputs: _Inputs, config: AttentionConfig) -> Results:
    kernels, batch, step, random = inputs.kernels, inputs.batch, inputs.step, inputs.random
    device, to_torch, size = kernels.device, kernels.to_torch, config.head_size
    query_width, kv_width = config.heads * size, 2 * config.kv_heads * size
    qkv_width, positions = query_width + kv_width, max(chunk.end for chunk in step)
    if config.qk_norm:
        gains = kernels.from_torch(random(config.heads + config.kv_heads, size))
        normed = kernels.norm_slices(inputs.activations(qkv_width), gains, inputs.config.norm_eps)
        yield "head norm", to_torch(normed)
    if config.score_scale or config.rope.query_scale_beta:
        scales = kernels.from_torch(random(positions))
        scaled = kernels.scale_queries(inputs.activations(qkv_width), query_width, scales, batch)
        yield "query scale", to_torch(scaled)

    cache = kernels.new_cache(KvShape(1, config.kv_heads, size, kernels.dtype), inputs.blocks)
    stored = torch.full((inputs.blocks * BLOCK_TOKENS, kv_width), torch.nan)
    for chunk in step:
        stored[slots_of(chunk.blocks)[: chunk.start]] = random(chunk.start, kv_width)
    stored = stored.to(device, kernels.dtype)
    every_slot = torch.arange(len(stored), dtype=torch.int32, device=device)
    cache.scatter(range(1), every_slot, stored.view(-1).view(torch.uint8))
    rope = kernels.from_torch(rope_table(config.rope, size, positions))
    queries = kernels.rotate_and_store(inputs.activations(qkv_width), rope, batch, cache, 0)
    written, slots = stored[: inputs.tokens], upload(inputs.arrays.slots, device)
    cache.gather(range(1), slots, written.view(-1).view(torch.uint8))
    yield "RoPE and cache write", written
    # Large enough to take a real share of the softmax from a long context.
    sinks = kernels.from_torch(random(config.heads) + 3) if config.sinks else None
    yield "attention", to_torch(kernels.attend(queries, batch, cache, 0, config.window, sinks))


def _mlp_results(inputs: _Inputs, config: MlpConfig | ExpertsConfig) -> Results:
    # Large enough to reach a clamp, if the activation has one.
    gate_up = inputs.as_activations(4 * inputs.random(inputs.tokens, 2 * config.intermediate_size))
    yield "activation", inputs.kernels.to_torch(inputs.kernels.gate(gate_up, config.activation))
    if isinstance(config, ExpertsConfig):
        yield from _experts_results(inputs, config)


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
        signs = inputs.random(count, outputs, 1).sign()  # Or the maximums make all outputs alike.
        return kernels.pack_experts(inputs.random_factor(count, outputs, depth) * signs / 64, bias)

    # A whole layer of experts can take gigabytes, so these are narrower. The sizes keep their
    # remainders, which decide how rows are padded and aligned.
    sizes = inputs.config.hidden_size, config.intermediate_size
    hidden, inner = (min(size, 128 + size % 64) for size in sizes)
    experts = Experts(count, matrix(2 * inner, hidden), matrix(hidden, inner), config.activation)
    x = inputs.as_activations(inputs.random_factor(inputs.tokens, hidden))
    yield "experts", to_torch(kernels.run_experts(x, weights, ids, experts))
