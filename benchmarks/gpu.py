"""`make bench-cuda`: the engine against the card's limits and transformers, then KV hand-off."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.engines import Contender, Phasesplit, Transformers
from benchmarks.processes import running
from benchmarks.transfer import HandOff, linked
from phasesplit.core.events import Job, Token
from phasesplit.core.sampling import Sampling
from phasesplit.engine.loading import load_engine
from phasesplit.engine.settings import Dtype, EngineSettings, LoadFormat
from phasesplit.model.config import ModelConfig, read_config

STREAMS, CONTEXT_TOKENS, PROMPT_TOKENS, STEPS = 64, 1024, 2048, 32
_POOL_TOKENS = STREAMS * 2 * CONTEXT_TOKENS + 2 * PROMPT_TOKENS
_WINDOW_S = 2.0


@dataclass(frozen=True)
class Times:
    one_stream_step_s: float
    batch_step_s: float
    prefill_s: float


def measure_limits(device: str) -> tuple[float, float]:
    """Return the bytes a second of a large copy, and the FLOP/s of a large product."""
    side = 512 if device == "cpu" else 8192
    a, b, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source = torch.randn(16, side, side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        samples = []
        for _ in range(5):
            began_s = time.perf_counter()
            results = [work() for _ in range(20)]
            results[-1].flatten()[0].item()  # Waits for the device.
            samples.append((time.perf_counter() - began_s) / 20)
        return median(samples)

    copy_s, product_s = (
        seconds(lambda: target.copy_(source)),
        seconds(lambda: torch.mm(a, b, out=out)),
    )
    return 2 * source.nbytes / copy_s, 2 * side**3 / product_s


def time_ours(model: str, device: str) -> Times:
    settings = EngineSettings(
        device,
        Dtype.BFLOAT16,
        load_format=LoadFormat.DUMMY,
        kv_cache_tokens=_POOL_TOKENS,
        step_tokens=PROMPT_TOKENS,
    )
    ours = Phasesplit(load_engine(model, settings))
    times = _time(ours)
    ours.close()
    return times


def time_transformers(model: str, device: str) -> Times:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        theirs = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(model), dtype=torch.bfloat16
        )
    return _time(Transformers(theirs.eval()))


def _time(contender: Contender) -> Times:
    def seconds(part: int, *work: int) -> float:
        contender.seconds(*work)
        return median(contender.seconds(*work)[part] for _ in range(3))

    return Times(
        seconds(1, 1, 128, STEPS) / STEPS,
        seconds(1, STREAMS, CONTEXT_TOKENS, STEPS) / STEPS,
        seconds(0, 1, PROMPT_TOKENS, 1),
    )


def floors(config: ModelConfig, bytes_per_s: float, flops: float) -> Times:
    """The least time that the card could take: reading for decode, multiplying for prefill."""
    head = config.vocab_size * config.hidden_size
    layers = config.parameters - head * (1 if config.tied_embeddings else 2)
    kv_bytes = 2 * config.layers * 2 * config.kv_heads * config.head_size
    # Two products, each over half of the square of tokens.
    attention = 2 * config.layers * config.heads * config.head_size * PROMPT_TOKENS**2
    return Times(
        (2 * (layers + head) + 128 * kv_bytes) / bytes_per_s,
        (2 * (layers + head) + STREAMS * CONTEXT_TOKENS * kv_bytes) / bytes_per_s,
        (2 * (layers * PROMPT_TOKENS + head) + attention) / flops,
    )


def measure_hand_off(model: str, device: str) -> None:
    second = "cuda:1" if device == "cuda" and torch.cuda.device_count() > 1 else device
    worker = ("worker", model, "--load-format", "dummy", "--dtype", "bfloat16", "--kv-cache-tokens")
    with (
        running(*worker, str(2 * PROMPT_TOKENS), "--device", second) as sender,
        running(*worker, str(_POOL_TOKENS), "--device", device) as receiver,
        linked(sender.grpc) as prefill,
        linked(receiver.grpc) as decode,
    ):
        hand_off = HandOff(prefill, decode, PROMPT_TOKENS)
        idle_rate = median(hand_off.bytes_per_s(8 * hand_off.kv_bytes) for _ in range(3))
        sampling = Sampling(CONTEXT_TOKENS, temperature=0)
        attempts = range(100, 100 + STREAMS)
        decode.send(*(Job(each, [1] * CONTEXT_TOKENS, [], sampling) for each in attempts))

        def steps_per_s(meanwhile: Callable[[], object]) -> float:
            first, began_s = decode.positions[attempts[-1]], time.perf_counter()
            while (
                time.perf_counter() - began_s < _WINDOW_S
                and decode.positions[attempts[-1]] < first + 200
            ):
                meanwhile()
            return (decode.positions[attempts[-1]] - first) / (time.perf_counter() - began_s)

        def next_step() -> None:
            decode.wait_for(Token, attempts[-1])

        next_step()
        # Calm before and after, since the contexts grow as it goes.
        before, moved, began_s = steps_per_s(next_step), [], time.perf_counter()
        loaded = steps_per_s(lambda: moved.append(hand_off.once()))
        loaded_rate = sum(moved) / (time.perf_counter() - began_s)
        after = steps_per_s(next_step)
    where = "two cards" if second != device else "one device"
    print(f"\nKV hand-off of {hand_off.kv_bytes / 1e6:.0f} MB between two processes on {where}:")
    print(f"  {idle_rate / 1e9:.2f} GB/s idle, {loaded_rate / 1e9:.2f} while decoding (target 4)")
    slowdown = (before + after) / 2 / loaded - 1
    print(
        f"  back to back, it slows {STREAMS} decoding streams by {slowdown:.1%} (target under 10%)"
    )


def _apart(work: Callable[..., Any], *arguments: str) -> Any:
    """Run in a process of its own, which gives all its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="configs/llama-3-8b", help="a folder with a config")
    parser.add_argument("--device", default="cuda", help="cpu only tries out this program")
    model, device = vars(parser.parse_args()).values()
    if device != "cpu" and not torch.cuda.is_available():
        parser.exit(1, "There is no GPU that torch can use.\n")
    bytes_per_s, flops = _apart(measure_limits, device)
    name = device if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}: copies {bytes_per_s / 1e12:.2f} TB/s, multiplies {flops / 1e12:.0f} TFLOP/s")
    least = floors(read_config(Path(model)), bytes_per_s, flops)
    ours, theirs = _apart(time_ours, model, device), _apart(time_transformers, model, device)
    print(
        f"\n| {model}, bf16 | ms | Share of the limit | Target | transformers, ms |\n{'|---' * 5}|"
    )
    rows = {
        "one_stream_step_s": ("Decode step, 1 stream", 0.8),
        "batch_step_s": (f"Decode step, {STREAMS} streams of {CONTEXT_TOKENS}", 0.7),
        "prefill_s": (f"Prefill of {PROMPT_TOKENS}", 0.7),
    }
    for field, (label, target) in rows.items():
        own_s, floor_s, their_s = (getattr(each, field) for each in (ours, least, theirs))
        cells = f"{own_s * 1e3:.2f} | {floor_s / own_s:.0%} | {target:.0%} | {their_s * 1e3:.2f}"
        print(f"| {label} | {cells} |", flush=True)
    measure_hand_off(model, device)


if __name__ == "__main__":
    main()
