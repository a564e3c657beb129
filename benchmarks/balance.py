"""`make bench-balance`: each routing policy's goodput on two real workers, and multi-turn TTFT."""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.support.processes import COMMAND, running
from benchmarks.support.shifting import shifting_workload
from phasesplit_app.loadtest.goodput import next_probe

_PRECISION = 0.05
_CONVERSATIONS = 5


def _load_test(router: Sequence[str], rows: Iterable[dict[str, Any]], *flags: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch, running("router", *router) as server:
        trace, result = Path(scratch, "trace.jsonl"), Path(scratch, "result.json")
        trace.write_text("\n".join(map(json.dumps, rows)))
        test = ("loadtest", f"grpc://{server.grpc}", "--trace", trace, "--json", result, *flags)
        subprocess.run([*COMMAND, *test], capture_output=True, check=False)
        return json.loads(result.read_text())


def second_turn(router: Sequence[str]) -> None:
    """Compare the TTFT of a conversation's second turn with that of its first.

    A trace cannot contain the first reply's tokens, so the second turn prefills those again.
    """
    rows = [
        {"input_length": tokens, "output_length": 48, "hash_ids": [3 * index + i for i in range(3)]}
        for index in range(_CONVERSATIONS)
        for tokens in (1500, 1500 + 48 + 32)
    ]
    records = _load_test(router, rows, "--concurrency", "1")["runs"][0]["records"]
    ttfts_s = [record["first_token_s"] - record["planned_s"] for record in records]
    first_s, second_s = (statistics.median(ttfts_s[turn::2]) for turn in (0, 1))
    print(f"TTFT of a first turn {first_s:.2f} s, of a second {second_s:.2f} s", end=" ")
    print(f"({second_s / first_s:.3f} x)", flush=True)


def goodput(routers: dict[str, Sequence[str]], arguments: argparse.Namespace) -> None:
    """Bisect for all the policies in lockstep, so that a drifting machine affects them equally."""
    workload = shifting_workload(arguments.phase_requests, seed=0).scaled(*arguments.scales)
    rows = [
        {"prompt_tokens": item.prompt_tokens, "output_tokens": item.output_tokens}
        for item in workload.items
    ]
    slo_flags = ("--ttft", arguments.ttft, "--token-gap", arguments.token_gap)
    # The two ends of --rates are taken to meet and to miss the SLO, and are not run.
    low, high = arguments.rates
    steps = 2 ** max(0, math.ceil(math.log2(math.log(high / low, 1 + _PRECISION))))
    rates = [low * (high / low) ** (index / steps) for index in range(steps + 1)]
    missed_at = {name: {0: False, steps: True} for name in routers}
    while probes := {
        name: index
        for name in routers
        if (index := next_probe(missed_at[name], range(steps + 1), 0)) is not None
    }:
        for name, index in probes.items():
            rate = rates[index]
            result = _load_test(routers[name], rows, "--rate", f"{rate:.3f}", *slo_flags)
            missed_at[name][index] = not result["objective_met"]
            ttft_s, gap_s = result["ttft_s"]["p90"], result["token_gap_s"]["p99"]
            print(
                f"  {name} at {rate:.2f}: TTFT p90 {ttft_s:.2f} s, ITL p99 {gap_s:.3f} s",
                flush=True,
            )
    for name, missed in missed_at.items():
        index = max(index for index in missed if not missed[index])
        note = "" if 0 < index < steps - 1 else ", at the end of --rates"
        print(f"{name}: {rates[index]:.2f} requests/s{note}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--only", choices=["turns", "goodput"])
    parser.add_argument("--phase-requests", type=int, default=60)
    parser.add_argument("--scales", type=float, nargs=2, default=(1 / 16, 1 / 4))
    parser.add_argument("--rates", type=float, nargs=2, default=(0.9, 4))
    parser.add_argument("--ttft", default="3")
    parser.add_argument("--token-gap", default="0.15")
    arguments = parser.parse_args()
    worker = ("worker", arguments.model, "--device", "cpu", "--threads", "1")
    with running(*worker) as first, running(*worker) as second:
        common = (arguments.model, "--no-log-requests")
        split = (*common, "--prefill", first.grpc, "--decode", second.grpc)
        slo_flags = ("--ttft", arguments.ttft, "--token-gap", arguments.token_gap)
        if arguments.only != "goodput":
            second_turn(split)
        if arguments.only != "turns":
            routers = {
                "adaptive": (*split, *slo_flags),
                "unsplit": (*common, "--mixed", f"{first.grpc},{second.grpc}", *slo_flags),
                "fixed split": (*split, "--policy", "static"),
            }
            goodput(routers, arguments)


if __name__ == "__main__":
    main()
