"""`make bench-tensor-parallel`: two ranks of one thread against one rank of two threads."""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import torch

from benchmarks.sections.one_core import MEASURES, tokens_per_s
from benchmarks.support.engines import PhasesplitEngine
from benchmarks.support.processes import peak_bytes, running
from benchmarks.support.tables import medians, summarize, table
from phasesplit.core.sharding import Shard, split_columns
from phasesplit.engine.parallel.collectives import TorchCollectives
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit_app.worker import start_engine

_SHAPES = {"1 rank of 2 threads": (1, 2), "2 ranks of 1 thread": (2, 1)}
_SHORT_PROMPT_TOKENS = 64
_GLOO_CALLS = 1000
_EMPTY_MODEL = {"num_hidden_layers": 1, "vocab_size": 256, "intermediate_size": 64}


def compare_speed(model: str, rounds: int) -> str:
    rates = defaultdict(list)
    with ExitStack() as stack:
        engines = {}
        for name, (ranks, threads) in _SHAPES.items():
            settings = EngineSettings("cpu", Dtype.BFLOAT16, threads=threads, tensor_parallel=ranks)
            engine = start_engine(model, settings)
            stack.callback(engine.followers.close)
            engines[name] = stack.enter_context(closing(PhasesplitEngine(engine)))
            engines[name].time_phases(1, 32, 2)
        # Interleave the engines, so that a temporary slowdown affects both equally.
        for _ in range(rounds):
            for name, timed in engines.items():
                rates[name].append(tokens_per_s(timed, _SHORT_PROMPT_TOKENS))
    whole, sharded = map(medians, rates.values())
    rows = [[name, *map(summarize, zip(*own, strict=True))] for name, own in rates.items()]
    ratios = (f"{ours / other:.2f}" for ours, other in zip(sharded, whole, strict=True))
    return table([["Tokens/s", *MEASURES], *rows, ["2 ranks / 1", *ratios]])


def compare_memory(model: str) -> str:
    """Each rank's peak once it is ready, less its peak with a model that has almost no weights."""

    def peaks_bytes(folder: Path, *flags: str) -> list[int]:
        before = set(psutil.Process().children(recursive=True))
        sizes = ("--tensor-parallel", "2", "--dtype", "bfloat16", "--kv-cache-tokens", "1024")
        with running("worker", str(folder), "--device", "cpu", *sizes, *flags):
            ranks = set(psutil.Process().children(recursive=True)) - before
            return [peak_bytes(pid) for pid in sorted(each.pid for each in ranks)]

    source.fetch_weights(model, folder := source.locate(model))
    weights_bytes = 2 * read_config(folder).parameters
    with tempfile.TemporaryDirectory() as empty:
        config = json.loads((folder / "config.json").read_text()) | _EMPTY_MODEL
        Path(empty, "config.json").write_text(json.dumps(config))
        bases = peaks_bytes(Path(empty), "--load-format", "dummy")
    rows: list[list[object]] = [["Rank", "Peak, MB", "With no weights, MB", "Share of the weights"]]
    for rank, (peak, base) in enumerate(zip(peaks_bytes(folder), bases, strict=True)):
        share = (peak - base) / weights_bytes
        rows.append([rank, f"{peak / 1e6:.0f}", f"{base / 1e6:.0f}", f"{share:.0%}"])
    return table(rows)


def time_gloo(model: str) -> str:
    """What a decode step's all-gathers would cost without shared memory."""
    config = read_config(source.locate(model))
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as two,
    ):
        arguments = [(rank, f"{folder}/store", config.hidden_size) for rank in range(2)]
        call_s = max(two.starmap(_gloo_call_s, arguments, 1))
    step_ms = 4 * config.layers * call_s * 1e3
    return f"A gloo all-gather of one token takes {call_s * 1e6:.0f} us: {step_ms:.0f} ms a step."


def _gloo_call_s(rank: int, store_path: str, width: int) -> float:
    collectives = TorchCollectives(Shard(rank, 2), torch.device("cpu"), False, store_path)
    parts = split_columns(width, 2)
    x, began_s = torch.zeros(1, len(parts[rank])), time.perf_counter()
    for _ in range(_GLOO_CALLS):
        collectives.all_gather(x, parts)
    return (time.perf_counter() - began_s) / _GLOO_CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    sections = ("speed", "memory", "gloo")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    arguments = parser.parse_args()
    if "speed" in arguments.only:
        print(compare_speed(arguments.model, arguments.rounds), flush=True)
    if "memory" in arguments.only:
        print(compare_memory(arguments.model), flush=True)
    if "gloo" in arguments.only:
        print(time_gloo(arguments.model))


if __name__ == "__main__":
    main()
