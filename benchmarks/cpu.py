"""`make bench`: engine speed on one thread and on all cores, KV transfer, and worker memory."""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Callable

from benchmarks.sections import lending, quantized, threads, transfer
from benchmarks.sections.one_core import decode_bandwidth_use
from benchmarks.support.processes import FIXED_SPLIT, peak_bytes, running
from phasesplit import AsyncClient
from phasesplit.engine.settings import WORKER_OVERHEAD_BYTES
from phasesplit.model import source
from phasesplit.model.config import read_config

_ON_CPU = ("--device", "cpu", "--dtype", "bfloat16")
_POOL_TOKENS = 8192


def measure_memory(model: str) -> None:
    """Measure the worst case: Ray actors that compile kernels, then fill KV pools and batches."""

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
        print(f"  {name}: {size_bytes / 1e6:.0f} MB, so {rest_mb:.0f} MB of overhead ({limit})")


def main() -> None:
    sections: dict[str, Callable[[], str | None]] = {
        "threads": lambda: threads.compare_threads(model, rounds, arguments.openvino),
        "quantized": lambda: quantized.compare_speed(model, rounds, arguments.openvino),
        "perplexity": lambda: quantized.compare_perplexity(model, arguments.fp8_kv),
        "serial": lambda: threads.serial_fraction(model, rounds),
        "busy": lambda: threads.beside_a_busy_process(model, rounds),
        "serve": lambda: threads.through_serve(model, rounds),
        "lending": lambda: lending.single_request_latency(model, rounds),
        "idle": lambda: lending.idle_cpu(model),
        "image": lambda: threads.image_ttft(rounds),
        "transfer": lambda: transfer.compare_transports(model, rounds),
        "memory": lambda: measure_memory(model),
        "decode": lambda: decode_bandwidth_use(model, rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--openvino", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--fp8-kv", action="store_true", help="add FP8 KV to the perplexities")
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    arguments = parser.parse_args()
    model, rounds = arguments.model, arguments.rounds
    for name in arguments.only:
        if report := sections[name]():
            print(f"\n{report}", flush=True)


if __name__ == "__main__":
    main()
