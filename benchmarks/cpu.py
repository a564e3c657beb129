"""`make bench`: the engine on one core beside its peers, KV transfer, and a worker's memory."""

import argparse
import asyncio
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.processes import FIXED_SPLIT, peak_bytes, running
from benchmarks.transfer import HandOff, grpc_bytes_per_s, linked, tcp_bytes_per_s
from phasesplit import AsyncClient
from phasesplit.engine.settings import WORKER_OVERHEAD_BYTES, Dtype, EngineSettings
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.rpc.kv_frames import FRAME_BYTES

_ON_CPU = ("--device", "cpu", "--dtype", "bfloat16")
_STEPS = 32
_POOL_TOKENS = 8192


def compare_engines(model: str, rounds: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    from benchmarks import llama_cpp
    from benchmarks.engines import Contender, Phasesplit, Transformers
    from phasesplit.engine.loading import load_engine

    program = llama_cpp.build("llama-batched-bench")
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)})  # Threads and processes started from here inherit it.
    torch.set_num_threads(1)
    ours = Phasesplit(load_engine(model, EngineSettings("cpu", Dtype.BFLOAT16, threads=1)))
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, "model.gguf")
        llama_cpp.write_gguf(model, weights)
        contenders: dict[str, Contender] = {
            "phasesplit": ours,
            "llama.cpp, flash attention": llama_cpp.LlamaCpp(program, weights, True),
            "llama.cpp, plain attention": llama_cpp.LlamaCpp(program, weights, False),
            "transformers": Transformers(
                AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
            ),
        }
        for contender in contenders.values():
            contender.seconds(1, 32, 2)
        # In turns, so that a slow spell of the machine falls on all of them.
        for _ in range(rounds):
            for name, contender in contenders.items():
                prefill_s, decode_s = contender.seconds(1, 512, _STEPS)
                rates[name]["prefill 512"].append(512 / prefill_s)
                rates[name]["decode, 1 stream"].append(_STEPS / decode_s)
                _, decode_s = contender.seconds(16, 64, _STEPS)
                rates[name]["decode, 16 streams"].append(16 * _STEPS / decode_s)
    ours.close()
    os.sched_setaffinity(0, cpus)
    _print_rates(rates)


def _print_rates(rates: dict[str, dict[str, list[float]]]) -> None:
    measures = list(rates["phasesplit"])
    print(f"\n| Tokens/s on one core: median (range) | {' | '.join(measures)} |\n|---|---|---|---|")
    for name, own in rates.items():
        cells = (f"{median(own[m]):.1f} ({min(own[m]):.0f}-{max(own[m]):.0f})" for m in measures)
        print(f"| {name} | {' | '.join(cells)} |")
    for peer in ("llama.cpp", "transformers"):
        ratios = (
            median(rates["phasesplit"][measure])
            / max(median(own[measure]) for name, own in rates.items() if name.startswith(peer))
            for measure in measures
        )
        print(f"| phasesplit / best {peer} | {' | '.join(f'{each:.2f}' for each in ratios)} |")


def compare_transfer(model: str, rounds: int) -> None:
    worker = ("worker", model, *_ON_CPU)
    with running(*worker) as first, running(*worker) as second:
        with linked(first.grpc) as prefill, linked(second.grpc) as decode:
            hand_off = HandOff(prefill, decode, prompt_tokens=2048)
            samples = [
                (
                    hand_off.bytes_per_s(10**9),
                    tcp_bytes_per_s(10**9, hand_off.kv_bytes),
                    tcp_bytes_per_s(10**9, FRAME_BYTES),
                    grpc_bytes_per_s(10**9),
                )
                for _ in range(3 * rounds)
            ]
    ours, *baselines = map(median, zip(*samples, strict=True))
    print(f"\nKV hand-off of {hand_off.kv_bytes / 1e6:.0f} MB: {ours / 1e9:.2f} GB/s")
    names = ("plain TCP, a buffer of that size", "plain TCP, 1 MiB in cache", "bare gRPC")
    for name, rate in zip(names, baselines, strict=True):
        print(f"  {ours / rate:.2f} of {name} ({rate / 1e9:.2f} GB/s)")


def measure_memory(model: str) -> None:
    """The worst case: Ray actors that compile their kernels, then fill their pools and batches."""

    async def peaks_under_load(address: str) -> dict[str, int]:
        async with AsyncClient(address) as client:
            for requests, prompt_tokens, max_tokens in ((8, 1000, 20), (256, 1, 15)):
                prompt = [1] * prompt_tokens
                await asyncio.gather(
                    *(
                        client.generate(prompt, max_tokens=max_tokens, top_p=0.9, logprobs=5)
                        for _ in range(requests)
                    )
                )
            return {each.name: peak_bytes(each.pid) for each in (await client.status()).workers}

    folder = source.locate(model)
    config = read_config(folder)
    source.fetch_weights(model, folder)
    with tempfile.TemporaryDirectory() as cold_cache:
        serve = (
            "serve",
            str(folder),
            *_ON_CPU,
            "--kv-cache-tokens",
            str(_POOL_TOKENS),
            "--no-log-requests",
            *FIXED_SPLIT,
        )
        with running(*serve, environment=os.environ | {"XDG_CACHE_HOME": cold_cache}) as server:
            peaks = asyncio.run(peaks_under_load(server.grpc))
    weights_mb = config.parameters * 2 / 1e6
    pool_mb = _POOL_TOKENS * config.layers * 2 * config.kv_heads * config.head_size * 2 / 1e6
    print(f"\nPeak memory, with {weights_mb:.0f} MB of weights and a KV pool of {pool_mb:.0f} MB:")
    for name, size_bytes in peaks.items():
        rest_mb = size_bytes / 1e6 - weights_mb - pool_mb
        limit = f"the limit is {WORKER_OVERHEAD_BYTES / 1e6:.0f}"
        print(f"  {name}: {size_bytes / 1e6:.0f} MB, so {rest_mb:.0f} MB beside them ({limit})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["engine", "transfer", "memory"])
    arguments = parser.parse_args()
    if arguments.only in (None, "transfer"):
        compare_transfer(arguments.model, arguments.rounds)
    if arguments.only in (None, "memory"):
        measure_memory(arguments.model)
    if arguments.only in (None, "engine"):
        compare_engines(arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()
