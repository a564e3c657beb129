"""The engine on one core: against baselines and the core's limits, and how its costs scale."""

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks.baselines import ceilings, llama_cpp
from benchmarks.support.engines import PhasesplitEngine, TimedEngine, TransformersEngine
from benchmarks.support.processes import peak_bytes
from benchmarks.support.tables import medians, summarize, table
from phasesplit.engine.settings import Dtype, EngineSettings, LoadFormat, Quantization
from phasesplit.engine.startup.loading import load_engine
from phasesplit.model import source
from phasesplit.model.config import ModelConfig, read_config

PROMPT_TOKENS, STEPS, STREAMS = 512, 32, 16
MEASURES = (f"Prefill of {PROMPT_TOKENS}", "Decode, 1 stream", f"Decode, {STREAMS} streams")
_RATIOS = (
    ("phasesplit, bf16", "llama.cpp, BF16"),
    ("phasesplit, int8", "llama.cpp, Q8_0"),
    ("phasesplit, bf16", "transformers"),
)


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Pin to the last CPU for a count of 1. More threads may use every CPU."""
    cpus = os.sched_getaffinity(0)
    if count == 1:
        os.sched_setaffinity(0, {max(cpus)})  # Threads and processes started from here inherit it.
    torch.set_num_threads(1)
    yield
    os.sched_setaffinity(0, cpus)


def _ours(model: str, quantization: Quantization = Quantization.NONE) -> PhasesplitEngine:
    settings = EngineSettings("cpu", Dtype.BFLOAT16, quantization, threads=1)
    return PhasesplitEngine(load_engine(model, settings))


def compare_engines(model: str, rounds: int, with_transformers: bool) -> str:
    program = llama_cpp.build("llama-batched-bench")
    rates: dict[str, list[list[float]]] = defaultdict(list)
    limits = []
    with on_cores(1), ExitStack() as stack:
        methods = Quantization.NONE, Quantization.INT8
        bf16, int8 = (stack.enter_context(closing(_ours(model, each))) for each in methods)
        engines: dict[str, TimedEngine] = {"phasesplit, bf16": bf16, "phasesplit, int8": int8}
        for kind in ("BF16", "Q8_0"):
            for flash, attention in ((True, "flash"), (False, "plain")):
                peer = llama_cpp.LlamaCpp(program, llama_cpp.weights(model, kind), flash)
                engines[f"llama.cpp, {kind}, {attention} attention"] = peer
        if with_transformers:
            reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
            engines["transformers"] = TransformersEngine(reference)
        for engine in engines.values():
            engine.time_phases(1, 32, 2)
        # Interleave the engines, so that a temporary slowdown affects all of them equally.
        for _ in range(rounds):
            limits.append((ceilings.read_bytes_per_s() / 1e9, ceilings.flop_per_s() / 1e9))
            for name, engine in engines.items():
                rates[name].append(tokens_per_s(engine))
            engines.pop("transformers", None)  # Too slow to be worth more than one round.
    read_gb, gflop = zip(*limits, strict=True)
    config = read_config(source.locate(model))
    step_gb = step_bytes(config) / 1e9
    prefill, decode, _ = medians(rates["phasesplit, bf16"])
    prefill_gflop = prefill * prefill_flop(config) / PROMPT_TOKENS / 1e9
    return (
        f"{_rate_table(rates)}\n\nThe core reads {summarize(read_gb, 1)} GB/s, and one stream in "
        f"bf16 uses {decode * step_gb / median(read_gb):.0%} of that. Its best in-cache matmul "
        f"reaches {summarize(gflop)} GFLOP/s, and prefill reaches "
        f"{prefill_gflop / median(gflop):.0%} of that."
    )


def decode_bandwidth_use(model: str, rounds: int) -> str:
    """Measure the share of memory bandwidth that decode uses. The weights are random."""
    config, shares, rates = read_config(source.locate(model)), [], []
    settings = EngineSettings("cpu", Dtype.BFLOAT16, load_format=LoadFormat.DUMMY, threads=1)
    with on_cores(1), closing(PhasesplitEngine(load_engine(model, settings))) as engine:
        for _ in range(rounds):
            ceiling = ceilings.read_bytes_per_s()
            rates.append(STEPS / engine.time_phases(1, PROMPT_TOKENS, STEPS)[1])
            shares.append(100 * rates[-1] * step_bytes(config) / ceiling)
    return (
        f"One stream: {summarize(rates, 1)} tokens/s, {summarize(shares)}% of the core's bandwidth"
    )


def tokens_per_s(engine: TimedEngine, batch_prompt_tokens: int = PROMPT_TOKENS) -> list[float]:
    """Return the engine's tokens/s in each of MEASURES."""
    prefill_s, alone_s = engine.time_phases(1, PROMPT_TOKENS, STEPS)
    _, together_s = engine.time_phases(STREAMS, batch_prompt_tokens, STEPS // 2)
    return [PROMPT_TOKENS / prefill_s, STEPS / alone_s, STREAMS * STEPS / 2 / together_s]


def _rate_table(rates: dict[str, list[list[float]]]) -> str:
    rows = [["Tokens/s on one core", *MEASURES]]
    rows += [[name, *map(summarize, zip(*own, strict=True))] for name, own in rates.items()]
    for ours, peer in _RATIOS:
        settings = [medians(own) for name, own in rates.items() if name.startswith(peer)]
        if not settings:
            continue
        pairs = zip(medians(rates[ours]), map(max, zip(*settings, strict=True)), strict=True)
        rows.append([f"{ours} / best {peer}", *(f"{own / best:.2f}" for own, best in pairs)])
    return table(rows)


def scaling(model: str) -> str:
    config = read_config(source.locate(model))
    rows = [["Growth", "Time", "Arithmetic", "Peak memory, MB", "KV, MB"]]
    cases = {
        "Prefill, from 400 to 4,000 tokens": ((1, 400), (1, 4000)),
        "Decode, from 16 to 160 streams": ((16, 64), (160, 64)),
    }
    for title, sizes in cases.items():
        # Use a fresh process, so that its peak memory is this case's alone.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            small, large = pool.submit(_costs, model, config, sizes).result()
        ratios = (f"x {large[index] / small[index]:.1f}" for index in (0, 1))
        growth = (f"+ {(large[index] - small[index]) / 1e6:.0f}" for index in (2, 3))
        rows.append([title, *ratios, *growth])
    return table(rows)


def _costs(model: str, config: ModelConfig, sizes: list[tuple[int, int]]) -> list[list[float]]:
    """For each (streams, tokens): seconds, arithmetic, peak memory and KV."""
    costs = []
    with on_cores(1), closing(_ours(model)) as engine:
        engine.time_phases(1, 512, 2)
        Path("/proc/self/clear_refs").write_text("5")  # Reset the peak, to exclude loading.
        for streams, tokens in sizes:
            prefill_s, decode_s = engine.time_phases(streams, tokens, steps := 16)
            if streams == 1:
                work = [prefill_s, _flop(config, tokens, 0)]
            else:
                work = [decode_s, streams * _flop(config, 1, tokens + steps)]
            costs.append([*work, peak_bytes(os.getpid()), _kv_bytes(config, engine.peak_kv_tokens)])
    return costs


def step_bytes(config: ModelConfig, weight_bits: float = 16) -> float:
    """Return the bytes that a decode step of one stream reads, with KV in bf16."""
    weights_bytes = config.active_parameters * weight_bits / 8
    return weights_bytes + _kv_bytes(config, PROMPT_TOKENS + STEPS // 2)


def prefill_flop(config: ModelConfig) -> float:
    return _flop(config, PROMPT_TOKENS, 0)


def _flop(config: ModelConfig, new_tokens: int, old_tokens: int) -> float:
    """Only the last token goes through the output head."""
    head = config.vocab_size * config.hidden_size
    body = config.active_parameters - head * (1 if config.tied_embeddings else 2)
    pairs = new_tokens * (old_tokens + new_tokens / 2)
    attention = 2 * pairs * config.layers * config.heads * config.head_size
    return 2 * (new_tokens * body + head + attention)


def _kv_bytes(config: ModelConfig, tokens: int) -> int:
    return tokens * config.layers * 2 * config.kv_heads * config.head_size * 2
