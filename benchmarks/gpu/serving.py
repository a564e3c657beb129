"""Two worker processes: the KV hand-off between them, and a load test through the router."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median

from benchmarks.support.processes import COMMAND, running
from benchmarks.support.tables import table
from benchmarks.support.transfer import HandOff, linked, tcp_bytes_per_s
from phasesplit.core.events import Job, Token
from phasesplit.core.sampling import SamplingParams

_STREAMS, _CONTEXT_TOKENS, _PROMPT_TOKENS = 64, 1024, 2048
_WINDOW_S, _WINDOW_STEPS = 2.0, 200
_LOAD = ("--prompt-tokens", "1024", "--output-tokens", "128", "--rate", "8", "--requests", "100")


@contextmanager
def two_workers(model: str, devices: tuple[str, str], transport: str) -> Iterator[list[str]]:
    """Start two workers with random weights, and yield their addresses."""
    share = "0.5" if devices[0] == devices[1] else "1"
    flags = (
        "--load-format",
        "dummy",
        "--dtype",
        "bfloat16",
        "--memory-share",
        share,
        "--kv-transport",
        transport,
    )
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        starts = [running("worker", model, *flags, "--device", device) for device in devices]
        yield [worker.grpc for worker in pool.map(stack.enter_context, starts)]


def measure_hand_off(sender: str, receiver: str) -> str:
    with linked(sender) as prefill, linked(receiver) as decode:
        hand_off = HandOff(prefill, decode, _PROMPT_TOKENS)
        idle_rate = median(hand_off.bytes_per_s(8 * hand_off.kv_bytes) for _ in range(3))
        tcp_rate = tcp_bytes_per_s(8 * hand_off.kv_bytes, hand_off.kv_bytes)
        sampling = SamplingParams(_CONTEXT_TOKENS, temperature=0)
        attempts = range(100, 100 + _STREAMS)
        decode.send(*(Job(each, [1] * _CONTEXT_TOKENS, [], sampling) for each in attempts))

        def steps_per_s(meanwhile: Callable[[], object]) -> float:
            first, began_s = decode.positions[attempts[-1]], time.perf_counter()
            while (
                time.perf_counter() - began_s < _WINDOW_S
                and decode.positions[attempts[-1]] < first + _WINDOW_STEPS
            ):
                meanwhile()
            return (decode.positions[attempts[-1]] - first) / (time.perf_counter() - began_s)

        def next_step() -> None:
            decode.wait_for(Token, attempts[-1])

        next_step()
        # Measure without transfers both before and after, because the contexts keep growing.
        before, moved, began_s = steps_per_s(next_step), [], time.perf_counter()
        loaded = steps_per_s(lambda: moved.append(hand_off.once()))
        loaded_rate = sum(moved) / (time.perf_counter() - began_s)
        slowdown = (before + steps_per_s(next_step)) / 2 / loaded - 1
    return table(
        [
            (f"KV hand-off of {hand_off.kv_bytes / 1e6:.0f} MB", "Measured", "Target"),
            ("Between idle workers", f"{idle_rate / 1e9:.2f} GB/s", "4 GB/s"),
            ("One plain TCP connection", f"{tcp_rate / 1e9:.2f} GB/s", ""),
            (f"To a worker that decodes {_STREAMS} streams", f"{loaded_rate / 1e9:.2f} GB/s", ""),
            ("Slowdown of those streams", f"{slowdown:.0%}", "under 10%"),
        ]
    )


def measure_load(model: str, first: str, second: str) -> str:
    split = ("--prefill", first, "--decode", second)
    setups = {
        "One mixed worker": ("--mixed", second),
        "1 + 1, default policy": split,
        "1 + 1, `--policy static`": (*split, "--policy", "static"),
    }
    rows = [(" ".join(_LOAD), "Failed", "TTFT p50 / p90, ms", "ITL p50 / p99, ms")]
    for label, flags in setups.items():
        with running("router", model, *flags, "--http-port", "0", "--no-log-requests") as router:
            command = [*COMMAND, "loadtest", f"grpc://{router.grpc}", *_LOAD, "--json", "-"]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        ttft_s, itl_s = result["ttft_s"], result["token_gap_s"]
        ttft = f"{ttft_s['p50'] * 1e3:.0f} / {ttft_s['p90'] * 1e3:.0f}"
        itl = f"{itl_s['p50'] * 1e3:.1f} / {itl_s['p99'] * 1e3:.1f}"
        rows.append((label, result["failed"], ttft, itl))
    return table(rows)
