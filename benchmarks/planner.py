"""`make bench-planner`: the goodput that `plan` predicts for two workers, against a load test."""

import argparse
import json
import math
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.processes import COMMAND, running
from benchmarks.support.tables import table
from phasesplit_app.cli.loadtest import SLO_MISSED
from phasesplit_app.loadtest.goodput import first_where

_ENGINE = ("--device", "cpu", "--threads", "1", "--kv-cache-tokens", "65536")
_TTFT_S, _ITL_S = 3, 0.4
_SLO_FLAGS = ("--ttft", str(_TTFT_S), "--token-gap", str(_ITL_S))
_SCALES = {"coding": ("0.0625", "0.5"), "conversation": ("0.125", "0.25")}
_MAX_RATIO = 2
"""The load tests stay within this factor of the plan."""


class _Goodput(NamedTuple):
    met: float
    missed: float
    interpolated: float
    """Where the worse of the two latencies reaches its limit, between those two rates."""


def _measure(address: str, workload: Sequence[str], guess: float, step: float) -> _Goodput:
    excess: dict[int, float] = {}

    def misses(index: int) -> bool:
        rate = f"{guess * step**index:.4f}"
        test = ("loadtest", f"grpc://{address}", *workload, *_SLO_FLAGS, "--rate", rate)
        done = subprocess.run([*COMMAND, *test, "--json", "-"], capture_output=True, check=False)
        assert done.returncode in (0, SLO_MISSED), done.stderr
        result = json.loads(done.stdout)
        ttft_s, gap_s = result["ttft_s"]["p90"], result["token_gap_s"]["p99"]
        print(f"  at {rate}: TTFT p90 {ttft_s:.2f} s, ITL p99 {gap_s:.3f} s", flush=True)
        excess[index] = math.log(max(ttft_s / _TTFT_S, gap_s / _ITL_S))
        return excess[index] > 0 or bool(result["failed"])

    steps = math.ceil(math.log(_MAX_RATIO, step))
    edge = first_where(misses, range(-steps, steps + 1), 0, stride=1)
    if not (edge in excess and edge - 1 in excess):
        return _Goodput(math.nan, math.nan, math.nan)
    between = excess[edge - 1] / (excess[edge - 1] - max(excess[edge], 1e-9))
    return _Goodput(*(guess * step ** (edge - 1 + part) for part in (0, 1, between)))


def _planned(model: str, workload: Sequence[str], rounds: int, folder: Path) -> Any:
    """Plan from a fresh profile. Two run at once, since real workers share the CPU's caches."""
    sizes = ("--context-tokens", "1024", "--rounds", str(rounds))
    command = [*COMMAND, "profile", model, *_ENGINE, *sizes, "--output"]
    with subprocess.Popen([*command, folder / "other.json"]):
        subprocess.run([*command, profile := folder / "profile.json"], check=True)
    asked = ("plan", "--profile", profile, "--machines", "2", *workload, *_SLO_FLAGS)
    return json.loads(subprocess.check_output([*COMMAND, *asked, "--json", "-"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", default="500", help="In each load test, and in the plan.")
    parser.add_argument("--presets", nargs="+", choices=_SCALES, default=list(_SCALES))
    parser.add_argument("--rate-step", type=float, default=1.05, help="Between load tests.")
    parser.add_argument("--rounds", type=int, default=5, help="Of each profile.")
    parser.add_argument("--keep", type=Path, help="A folder in which to leave the last profile.")
    arguments = parser.parse_args()
    model = arguments.model
    rows = [["Requests/s", "Met", "Missed", "Interpolated", "Planned", "Planned / interpolated"]]
    worker = ("worker", model, *_ENGINE)
    with running(*worker) as one, running(*worker) as two, tempfile.TemporaryDirectory() as scratch:
        pools = {
            "best": ("--prefill", one.grpc, "--decode", two.grpc),
            "unsplit": ("--mixed", f"{one.grpc},{two.grpc}"),
        }
        for preset in arguments.presets:
            prompt_scale, output_scale = _SCALES[preset]
            workload = ("--preset", preset, "--requests", arguments.requests)
            workload += ("--prompt-scale", prompt_scale, "--output-scale", output_scale)
            plan = _planned(model, workload, arguments.rounds, arguments.keep or Path(scratch))
            for name, flags in pools.items():
                planned = plan[name]["rate"]
                with running("router", model, *flags, *_SLO_FLAGS, "--no-log-requests") as router:
                    found = _measure(router.grpc, workload, planned, arguments.rate_step)
                figures = (
                    f"{each:.2f}" for each in (*found, planned, planned / found.interpolated)
                )
                rows.append([f"{preset}, {name.replace('best', 'split')}", *figures])
                print(*rows[-1], flush=True)
    print(table(rows))


if __name__ == "__main__":
    main()
