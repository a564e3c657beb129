"""Quantized weights: speed against bf16, the memory bandwidth and the peers, and perplexity."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.baselines import ceilings, llama_cpp, openvino_peer
from benchmarks.sections.one_core import (
    MEASURES,
    PROMPT_TOKENS,
    STEPS,
    on_cores,
    step_bytes,
    tokens_per_s,
)
from benchmarks.support.engines import PhasesplitEngine, TimedEngine
from benchmarks.support.tables import summarize, table
from phasesplit.core.host.topology import usable_cores
from phasesplit.engine.settings import Dtype, EngineSettings, KvCacheDtype, Quantization
from phasesplit.engine.startup.loading import load_engine
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT
from phasesplit.model import source
from phasesplit.model.config import read_config

_INT8_BITS = 8.25
_PASSAGES = 8
_POOL_TOKENS = 10_240
_BATCHED = ("int8", "int4", "llama.cpp")
"""Only these are timed with many streams, whose prompts take the others minutes to prefill."""
_RATIOS = (
    ("int8", "bf16"),
    ("int4", "bf16"),
    ("fp8", "bf16"),
    ("int4", "llama.cpp Q4_0"),
    ("int8", "OpenVINO int8"),
)

Rates = dict[str, list[list[float]]]
"""By engine: each round's tokens/s in the first two or all of MEASURES."""


def compare_speed(model: str, rounds: int, with_openvino: bool) -> str:
    counts = sorted({1, usable_cores()})
    return "\n\n".join(_speed_on(model, threads, rounds, with_openvino) for threads in counts)


def _speed_on(model: str, threads: int, rounds: int, with_openvino: bool) -> str:
    rates: Rates = defaultdict(list)
    read_gb = []
    with on_cores(threads), ExitStack() as stack:
        engines = dict(_engines(model, threads, with_openvino, stack))
        for engine in engines.values():
            engine.time_phases(1, 32, 2)
        # Interleave the engines, so that a temporary slowdown affects all of them equally.
        for _ in range(rounds):
            read_gb.append(ceilings.read_bytes_per_s(threads) / 1e9)
            for name, engine in engines.items():
                rates[name].append(_tokens_per_s(name, engine))
    step_gb = step_bytes(read_config(source.locate(model)), _INT8_BITS) / 1e9
    share = median(each[1] for each in rates["int8"]) * step_gb / median(read_gb)
    return (
        f"{_rate_table(rates, threads)}\n\nWith {threads} thread(s), memory is read at "
        f"{summarize(read_gb, 1)} GB/s, and one stream in int8 uses {share:.0%} of that."
    )


def _engines(
    model: str, threads: int, with_openvino: bool, stack: ExitStack
) -> Iterator[tuple[str, TimedEngine]]:
    for method in Quantization:
        engine = _ours(model, quantization=method, threads=threads)
        yield _name(method), stack.enter_context(closing(engine))
    program, weights = llama_cpp.build("llama-batched-bench"), llama_cpp.weights(model, "Q4_0")
    for flash, attention in ((True, "flash"), (False, "plain")):
        peer = llama_cpp.LlamaCpp(program, weights, flash, threads)
        yield f"llama.cpp Q4_0, {attention} attention", peer
    for precision in ("u8", "bf16" if HAS_BF16_DOT else "f16") if with_openvino else ():
        process = openvino_peer.OpenVino(openvino_peer.weights(model, "int8"), threads, precision)
        yield f"OpenVINO int8, {precision} KV", stack.enter_context(closing(process))


def _ours(model: str, dtype: Dtype = Dtype.BFLOAT16, **settings: object) -> PhasesplitEngine:
    engine = load_engine(
        model, EngineSettings("cpu", dtype, kv_cache_tokens=_POOL_TOKENS, **settings)
    )
    return PhasesplitEngine(engine)


def _name(method: Quantization) -> str:
    return "bf16" if method == Quantization.NONE else str(method)


def _tokens_per_s(name: str, engine: TimedEngine) -> list[float]:
    if name.startswith(_BATCHED):
        return tokens_per_s(engine)
    prefill_s, decode_s = engine.time_phases(1, PROMPT_TOKENS, STEPS)
    return [PROMPT_TOKENS / prefill_s, STEPS / decode_s]


def _rate_table(rates: Rates, threads: int) -> str:
    """A ratio is the median of the rounds' ratios, against the peer's best setting in each."""
    rows = [[f"Tokens/s with {threads} thread(s)", *MEASURES]]
    rows += [[name, *map(summarize, zip(*own, strict=True))] for name, own in rates.items()]
    for ours, other in _RATIOS:
        if settings := [own for name, own in rates.items() if name.startswith(other)]:
            ratios = [
                [own / max(theirs) for own, *theirs in zip(*each_round, strict=False)]
                for each_round in zip(rates[ours], *settings, strict=True)
            ]
            rows.append(
                [f"{ours} / {other}", *(summarize(each, 2) for each in zip(*ratios, strict=True))]
            )
    return table(row + [""] * (len(rows[0]) - len(row)) for row in rows)


def compare_perplexity(model: str, with_fp8_kv: bool) -> str:
    folder, results = source.locate(model), {}
    for method in Quantization:
        results[_name(method)] = _perplexity(_ours(model, quantization=method), folder)
    if with_fp8_kv:
        results["bf16, FP8 KV"] = _perplexity(_ours(model, kv_cache_dtype=KvCacheDtype.FP8), folder)
    with tempfile.TemporaryDirectory() as rounded:
        _write_q4_0_values(model, folder, Path(rounded))
        results["Q4_0's values, in float32"] = _perplexity(_ours(rounded, Dtype.FLOAT32), folder)
    rows = [
        [name, f"{value:.3f}", f"{value / results['bf16'] - 1:+.2%}"]
        for name, value in results.items()
    ]
    return table([["Weights", "Perplexity", "Against bf16"], *rows])


def _perplexity(engine: PhasesplitEngine, folder: Path) -> float:
    """Measure perplexity on the start of the longest topics in Python's built-in help."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = sorted(topics.values(), key=len)[-_PASSAGES:]
    prompts = [tokenizer.encode(text).ids[:PROMPT_TOKENS] for text in texts]
    with closing(engine):
        return math.exp(-fmean(each for prompt in prompts for each in engine.logprobs(prompt)))


def _write_q4_0_values(model: str, folder: Path, target: Path) -> None:
    """Write a float32 checkpoint whose weights are rounded as in llama.cpp's Q4_0."""
    for file in folder.glob("*.json"):
        shutil.copy(file, target)
    for file in source.fetch_weights(model, folder):
        tensors = load_file(file)
        rounded = {name: llama_cpp.rounded(name, each, "Q4_0") for name, each in tensors.items()}
        save_file(rounded, target / file.name)
