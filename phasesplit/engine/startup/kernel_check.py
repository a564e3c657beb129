"""Compares a back end's kernels with the reference, on the real device and the model's shapes."""

from collections.abc import Iterator
from typing import Any

import torch

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.errors import StartupError
from phasesplit.core.images import Tile
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.inputs import build_batch, slots_of
from phasesplit.engine.execution.runtime import upload
from phasesplit.kernels.interface import Kernels, KvShape
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import ModelConfig
from phasesplit.model.decoder import rope_table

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
    window: int = 0,
) -> None:
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    results = (kernel_results(each, config, spans, window) for each in (kernels, reference))
    for (name, actual), (_, expected) in zip(*results, strict=True):
        # By row, so that a single wrong token cannot hide among the right ones.
        errors = (actual.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)
        if not (error := errors.max().item()) <= _TOLERANCES[kernels.dtype]:
            raise StartupError(
                f"The {name} kernel is wrong on {kernels.device}: its relative error against the "
                f"reference is {error:.2g}, and the limit is {_TOLERANCES[kernels.dtype]:g}. "
                "Please report this. Until then, use --kernels reference."
            )


def kernel_results(
    kernels: Kernels[Any, Any, Any],
    config: ModelConfig,
    spans: tuple[tuple[int, int], ...],
    window: int,
) -> Iterator[tuple[str, torch.Tensor]]:
    generator, device, to_torch = torch.Generator().manual_seed(0), kernels.device, kernels.to_torch

    def random(*shape: int) -> torch.Tensor:
        # Every dtype holds these values exactly.
        return torch.randint(-64, 65, shape, generator=generator, dtype=torch.int8) / 32

    def activations(width: int) -> Any:
        inputs = random(len(batch.token_ids), width)
        return kernels.from_torch(inputs.to(kernels.activation_dtype))

    blocks = sum(blocks_for(cached + new) for cached, new in spans)
    free = torch.randperm(blocks, generator=generator).tolist()
    step = []
    for cached, new in spans:
        own = [free.pop() for _ in range(blocks_for(cached + new))]
        image = Tile(b"", 0, range(cached + new // 2, cached + new - 1), bidirectional=True)
        has_image = config.vision and config.vision.bidirectional and new > 2
        images = [(image, torch.empty(0))] if has_image else []
        step.append(ChunkInput(cached, cached + new, [0] * new, own, images=images))
    arrays = build_batch(step)
    batch = arrays.map(lambda array: kernels.from_torch(upload(array, device)))

    hidden, size, eps = config.hidden_size, config.head_size, config.norm_eps
    kv_width = 2 * config.kv_heads * size
    weight, inputs = random(80, hidden), random(len(batch.token_ids), hidden)
    weight[:, ::16] = inputs[:, ::16] = 127 / 32  # This maximum makes int8 exact too.
    weight /= 2 ** ((torch.arange(80)[:, None] + torch.arange(hidden) // 64) % 3)  # Varied scales.
    inputs = kernels.from_torch(inputs.to(kernels.activation_dtype))
    yield "matrix product", to_torch(kernels.linear(inputs, kernels.pack(weight, None)))
    gain = kernels.from_torch(random(hidden))
    normed, total = kernels.add_norm(activations(hidden), activations(hidden), gain, eps)
    yield "norm", to_torch(normed)
    yield "residual", to_torch(total)
    gate_up = activations(2 * config.intermediate_size)
    yield "activation", to_torch(kernels.gate(gate_up, config.activation))
    qkv_width = config.heads * size + kv_width
    if config.vision:
        rows, bias = (activations(hidden), activations(hidden)), kernels.from_torch(random(hidden))
        yield "layer norm", to_torch(kernels.add_layer_norm(*rows, gain, bias, eps)[0])
        activated = kernels.activate(activations(hidden), config.activation)
        yield "ungated activation", to_torch(activated)
    if config.head_norms:
        gains = kernels.from_torch(random(config.heads + config.kv_heads, size))
        normed = kernels.norm_slices(activations(qkv_width), gains, eps)
        yield "head norm", to_torch(normed)
    if config.output_norms:
        gains = kernels.from_torch(random(1, hidden))
        normed = kernels.norm_slices(activations(hidden), gains, eps)
        yield "output norm", to_torch(normed)

    cache = kernels.new_cache(KvShape(1, config.kv_heads, size, kernels.dtype), blocks)
    stored = torch.full((blocks * BLOCK_TOKENS, kv_width), torch.nan)
    for chunk in step:
        stored[slots_of(chunk.blocks)[: chunk.start]] = random(chunk.start, kv_width)
    stored = stored.to(device, kernels.dtype)
    every_slot = torch.arange(len(stored), dtype=torch.int32, device=device)
    cache.scatter(range(1), every_slot, stored.view(-1).view(torch.uint8))
    rope = kernels.from_torch(rope_table(config.rope, size, max(chunk.end for chunk in step)))
    queries = kernels.rotate_and_store(activations(qkv_width), rope, batch, cache, 0)
    written = stored[: len(arrays.slots)]
    cache.gather(range(1), upload(arrays.slots, device), written.view(-1).view(torch.uint8))
    yield "RoPE and cache write", written
    yield "attention", to_torch(kernels.attend(queries, batch, cache, 0, window))
