"""The quantized kernels against their bfloat16 counterparts, each timed alone."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.support.tables import table
from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.backends import choose_backend
from phasesplit.engine.execution.inputs import build_batch
from phasesplit.engine.execution.runtime import upload
from phasesplit.engine.settings import EngineSettings, KernelChoice
from phasesplit.kernels.interface import Kernels
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight
from phasesplit.model.config import ModelConfig, read_config

AnyKernels = Kernels[Any, Any, Any]

_FORMS = {
    "int4, groups of 128, with offsets": (CodeType.INT4, 128, True),
    "int4, groups of 32": (CodeType.INT4, 32, False),
    "fp4, groups of 32": (CodeType.FP4, 32, False),
    "int8, groups of 64": (CodeType.INT8, 64, False),
    "fp8, groups of 128": (CodeType.FP8, 128, False),
    "fp8, a scale for each row": (CodeType.FP8, None, False),
}
_TOKENS = (1, 16, 64, 256, 512, 513, 2048)
"""These lie on both sides of each change of method."""
_LAYERS = 12
"""Layers take turns, as in a model, so that none stays in the L2 cache."""
_ATTENTION_CASES = {"Decode, 64 x 1,024": [(1023, 1)] * 64, "Prefill of 2,048": [(0, 2048)]}


def compare_quantized(model: str, device: str) -> str:
    config, choice = read_config(Path(model)), KernelChoice.AUTO
    if device == "cpu":
        choice = KernelChoice.REFERENCE
    settings = EngineSettings(device, kernels=choice)
    kernels = choose_backend(settings, torch.bfloat16, config.head_size).kernels
    return f"{_compare_products(kernels, config)}\n\n{_compare_attention(kernels, config)}"


def _compare_products(kernels: AnyKernels, config: ModelConfig) -> str:
    """The matrices have the shapes of the attention block's two projections."""
    query_width, hidden = config.heads * config.head_size, config.hidden_size
    qkv_width = query_width + 2 * config.kv_heads * config.head_size

    def times_s(make: Callable[[int, int], Any]) -> list[float]:
        shapes = [(qkv_width, hidden), (hidden, query_width)] * _LAYERS
        matrices = [(kernels.pack(make(*shape), None), shape[1]) for shape in shapes]
        return [
            _seconds(
                kernels.device,
                [partial(kernels.linear, normal(tokens, width), each) for each, width in matrices],
            )
            for tokens in _TOKENS
        ]

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=kernels.dtype, device=kernels.device)

    def quantized(
        code_type: CodeType, group_size: int | None, has_offsets: bool, outputs: int, inputs: int
    ) -> QuantizedWeight:
        size = group_size or inputs
        codes = torch.randint(8, (outputs, inputs), dtype=torch.int8, device=kernels.device)
        scales = normal(outputs, -(-inputs // size)).float()
        return QuantizedWeight(code_type, codes, scales, size, scales if has_offsets else None)

    baseline_s = times_s(normal)
    rows = [["Speed-up of a product over bf16, by tokens", *(f"{each:,}" for each in _TOKENS)]]
    for label, form in _FORMS.items():
        pairs = zip(baseline_s, times_s(partial(quantized, *form)), strict=True)
        rows.append([label, *(f"{theirs / ours:.2f}" for theirs, ours in pairs)])
    return table(rows)


def _compare_attention(kernels: AnyKernels, config: ModelConfig) -> str:
    spec, device = KvSpec(config.kv_heads, config.head_size), kernels.device

    def time_s(spans: list[tuple[int, int]], value_bytes: int) -> float:
        each = blocks_for(sum(spans[0]))
        step = [
            ChunkInput(cached, cached + new, [0] * new, list(range(i * each, (i + 1) * each)))
            for i, (cached, new) in enumerate(spans)
        ]
        batch = build_batch(step).map(lambda array: upload(array, device))
        cache = kernels.new_cache(KvLayout([spec] * _LAYERS, value_bytes), each * len(spans))
        cache.planes.view(torch.uint8).random_(64)  # Small, finite numbers in both dtypes.
        tokens, width = len(batch.token_ids), config.heads * config.head_size
        queries = torch.randn(tokens, width, dtype=kernels.dtype, device=device)
        rope = torch.ones(sum(spans[0]), config.head_size, device=device)
        queries = kernels.rotate_queries(queries, rope, batch, cache, 0)
        attend = partial(kernels.attend, queries, batch, cache)
        return _seconds(device, [partial(attend, layer) for layer in range(_LAYERS)])

    rows = [["Attention", "Speed-up with FP8 KV over bf16"]]
    for label, spans in _ATTENTION_CASES.items():
        rows.append([label, f"{time_s(spans, 2) / time_s(spans, 1):.2f}"])
    return table(rows)


def _seconds(device: torch.device, calls: list[Callable[[], object]]) -> float:
    """The time of all the calls. On a GPU they are replayed as a graph, as they are in a step."""

    def run() -> None:
        for call in calls:
            call()

    began_s = time.perf_counter()
    run()
    if device.type != "cuda":
        return time.perf_counter() - began_s
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    samples = []
    for _ in range(5):
        torch.cuda.synchronize(device)
        began_s = time.perf_counter()
        for _ in range(20):
            graph.replay()
        torch.cuda.synchronize(device)
        samples.append((time.perf_counter() - began_s) / 20)
    return median(samples)
