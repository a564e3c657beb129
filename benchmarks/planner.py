"""`make bench-planner`: the goodput that `plan` predicts for two workers, against a load test."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.support.processes import COMMAND, running
from benchmarks.support.tables import table
from phasesplit_app.cli.loadtest import SLO_MISSED
from phasesplit_app.loadtest.goodput import first_where

_ENGINE = ("--device", "cpu", "--threads", "1", "--kv-cache-tokens", "65536")
_SLO_FLAGS = ("--ttft", "3", "--token-gap", "0.4")
_SCALES = {"coding": ("0.0625", "0.5"), "conversation": ("0.125", "0.25")}
_RATE_STEP, _MAX_STEPS = 1.05, 14


def _measured_goodput(address: str, workload: Sequence[str], guess: float) -> float:
    def misses(steps: int) -> bool:
        rate = f"{guess * _RATE_STEP**steps:.4f}"
        test = (
            "loadtest",
            f"grpc://{address}",
            *workload,
            *_SLO_FLAGS,
            "--rate",
            rate,
            "--json",
            "-",
        )
        done = subprocess.run([*COMMAND, *test], capture_output=True, check=False)
        assert done.returncode in (0, SLO_MISSED), done.stderr
        result = json.loads(done.stdout)
        ttft_s, gap_s = result["ttft_s"]["p90"], result["token_gap_s"]["p99"]
        print(f"  at {rate}: TTFT p90 {ttft_s:.2f} s, ITL p99 {gap_s:.3f} s", flush=True)
        return not result["objective_met"]

    steps = first_where(misses, range(-_MAX_STEPS, _MAX_STEPS + 1), 0) - 1
    return guess * _RATE_STEP**steps if abs(steps) < _MAX_STEPS else float("nan")


def _planned(model: str, workload: Sequence[str]) -> Any:
    """Plan from a fresh profile. Two run at once, since real workers share the CPU's caches."""
    command = [*COMMAND, "profile", model, *_ENGINE, "--context-tokens", "1024", "--output"]
    with tempfile.TemporaryDirectory() as scratch:
        with subprocess.Popen([*command, Path(scratch, "other.json")]):
            subprocess.run([*command, profile := Path(scratch, "profile.json")], check=True)
        asked = (
            "plan",
            "--profile",
            profile,
            "--machines",
            "2",
            *workload,
            *_SLO_FLAGS,
            "--json",
            "-",
        )
        return json.loads(subprocess.check_output([*COMMAND, *asked]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", default="500", help="Fewer make the plans more optimistic.")
    parser.add_argument("--presets", nargs="+", choices=_SCALES, default=list(_SCALES))
    arguments = parser.parse_args()
    model = arguments.model
    rows = [["Goodput, requests/s", "Measured", "Simulated before", "Simulated after", "Ratios"]]
    worker = ("worker", model, *_ENGINE)
    with running(*worker) as one, running(*worker) as two:
        pools = {
            "best": ("--prefill", one.grpc, "--decode", two.grpc),
            "unsplit": ("--mixed", f"{one.grpc},{two.grpc}"),
        }
        for preset in arguments.presets:
            prompt_scale, output_scale = _SCALES[preset]
            workload = ("--preset", preset, "--requests", arguments.requests)
            workload += ("--prompt-scale", prompt_scale, "--output-scale", output_scale)
            plan = _planned(model, workload)
            for name, flags in pools.items():
                with running("router", model, *flags, *_SLO_FLAGS, "--no-log-requests") as router:
                    measured = _measured_goodput(router.grpc, workload, first := plan[name]["rate"])
                plan = _planned(model, workload)  # To show how far the machine has drifted.
                rates = (first, plan[name]["rate"])
                figures = (f"{each:.2f}" for each in (measured, *rates))
                ratios = ", ".join(f"{each / measured:.2f}" for each in rates)
                rows.append([f"{preset}, {name.replace('best', 'split')}", *figures, ratios])
    print(table(rows))


if __name__ == "__main__":
    main()
