import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu
from benchmarks.gpu import host, quantized, serving, steps
from benchmarks.gpu.limits import measure_limits
from benchmarks.gpu.model import TINY_SHAPE, read_shape, write_model
from benchmarks.support.tables import table
from phasesplit.model.config import read_config

_PARTS = ("host", "steps", "transformers", "quantized", "hand-off", "load")
_LARGE_CARD_BYTES = 70e9


def compare_steps(model: str, device: str, with_transformers: bool) -> None:
    limits, config = _in_subprocess(measure_limits, device), read_config(Path(model))
    print(f"Copies {limits[0] / 1e12:.2f} TB/s, multiplies {limits[1] / 1e12:.0f} TFLOP/s\n")
    ours = _in_subprocess(steps.time_phasesplit, model, device)
    theirs = _in_subprocess(steps.time_transformers, model, device) if with_transformers else {}
    rows = [("Step, sequences x tokens", "ms", "Share of the limit", "Target", "transformers, ms")]
    for case in steps.CASES:
        if took_s := ours.get(case.label):
            share = limits.min_step_s(config, case.spans) / took_s
            target = f"{case.target:.0%}" if case.target else ""
            peer = f"{theirs[case.label] * 1e3:.1f}" if case.label in theirs else ""
            rows.append((case.label, f"{took_s * 1e3:.2f}", f"{share:.0%}", target, peer))
    print(table(rows), end="\n\n", flush=True)


def _in_subprocess(work: Callable[..., Any], *arguments: str) -> Any:
    """Run in a separate process, so that all of its GPU memory is freed afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=gpu.__doc__)
    parser.add_argument(
        "--model", type=Path, help="a folder with a config.json (default: chosen to fit the GPU)"
    )
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="run on the CPU with a tiny model, to check the benchmark's own code",
    )
    arguments = parser.parse_args()
    parts, began_s = set(arguments.only), time.monotonic()
    if "host" in parts:
        print(_in_subprocess(host.measure_host_time), end="\n\n", flush=True)
    if not (parts := parts - {"host"}):
        return
    if arguments.dry_run:
        print("A dry run on the CPU, with a tiny model. Its figures mean nothing.")
        shape, devices = TINY_SHAPE, ("cpu", "cpu")
    elif torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        # Two workers of the 8B shape, with their KV, do not fit on a card of 40 GB.
        by_card = "llama-3-8b" if card.total_memory > _LARGE_CARD_BYTES else "llama-3.2-1b"
        folder = arguments.model or Path("configs", by_card)
        print(f"{card.name}, torch {torch.__version__}, {folder} with random weights in bfloat16")
        shape = read_shape(folder)
        devices = ("cuda:0", "cuda:1" if torch.cuda.device_count() > 1 else "cuda:0")
    else:
        parser.exit(1, "There is no GPU that torch can use. --only host and --dry-run need none.\n")
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(shape, Path(scratch, "model"))
        if parts & {"steps", "transformers"}:
            compare_steps(model, devices[0], "transformers" in parts)
        if "quantized" in parts:
            comparison = _in_subprocess(quantized.compare_quantized, model, devices[0])
            print(comparison, end="\n\n", flush=True)
        # The load test uses the direct transport, which is the one that the manual advises on GPUs.
        for transport, own_parts in (("grpc", {"hand-off"}), ("direct", {"hand-off", "load"})):
            if not (own_parts := own_parts & parts):
                continue
            print(f"Two workers on {' and '.join(devices)}, with --kv-transport {transport}\n")
            with serving.two_workers(model, devices, transport) as workers:
                if "hand-off" in own_parts:
                    print(serving.measure_hand_off(*workers), end="\n\n", flush=True)
                if "load" in own_parts:
                    print(serving.measure_load(model, *workers), end="\n\n")
    print(f"Took {time.monotonic() - began_s:.0f} s")


if __name__ == "__main__":
    main()
