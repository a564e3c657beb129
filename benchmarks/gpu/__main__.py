import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu
from benchmarks.gpu import serving, steps
from benchmarks.gpu.limits import measure_limits
from benchmarks.gpu.model import write_model
from benchmarks.support.tables import table
from phasesplit.model.config import read_config

_PARTS = ("steps", "transformers", "hand-off", "load")
_LARGE_CARD_BYTES = 70e9


def compare_steps(model: str, with_transformers: bool) -> None:
    limits, config = _in_subprocess(measure_limits, "cuda"), read_config(Path(model))
    print(f"Copies {limits[0] / 1e12:.2f} TB/s, multiplies {limits[1] / 1e12:.0f} TFLOP/s\n")
    ours = _in_subprocess(steps.time_phasesplit, model, "cuda")
    theirs = _in_subprocess(steps.time_transformers, model, "cuda") if with_transformers else {}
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
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "There is no GPU that torch can use.\n")
    card, parts = torch.cuda.get_device_properties(0), set(arguments.only)
    # Two workers of the 8B shape, with their KV, do not fit on a card of 40 GB.
    by_card = "llama-3-8b" if card.total_memory > _LARGE_CARD_BYTES else "llama-3.2-1b"
    shape = arguments.model or Path("configs", by_card)
    print(f"{card.name}, torch {torch.__version__}, {shape} with random weights in bfloat16")
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(shape, Path(scratch, "model"))
        if parts & {"steps", "transformers"}:
            compare_steps(model, "transformers" in parts)
        if parts & {"hand-off", "load"}:
            devices = ("cuda:0", "cuda:1" if torch.cuda.device_count() > 1 else "cuda:0")
            print(f"Two workers, on {' and '.join(devices)}\n")
            with serving.two_workers(model, devices) as workers:
                if "hand-off" in parts:
                    print(serving.measure_hand_off(*workers), end="\n\n", flush=True)
                if "load" in parts:
                    print(serving.measure_load(model, *workers))


if __name__ == "__main__":
    main()
