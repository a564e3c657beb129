"""`make bench-splitting`: goodput against the ITL target, split and unsplit, beside vLLM."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.support import goodput_chart, servers
from benchmarks.support.processes import running
from benchmarks.support.tables import table
from benchmarks.support.trials import RATES, ServerTrials, slo_ratio
from phasesplit import Client
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.workload import Workload

_SCALES = (1 / 8, 1 / 4)
"""For the presets' prompts and replies, so that a run on a CPU takes under a minute."""
_TTFT_SLOWDOWN = 3
"""The TTFT target is this multiple of one worker's time for the prompt at p90, as in Splitwise."""
_IDLE_PROMPT_TOKENS = 512
_FIRST_RATE, _FIRST_VLLM_RATE = 3.0, RATES[21]
_FIXED_SPLIT_GUESS = 0.7
_NAMES = ("default", "fixed split", "unsplit", "vLLM")


def idle_times_s(model: str, folder: Path) -> tuple[float, float]:
    """A decode step and a prompt token on one idle worker of the default two. They are saved."""
    if not (saved := folder / "idle.json").exists():
        flags = ("--device", "cpu", "--no-log-requests", "--threads", str(servers.worker_threads()))
        with running("serve", model, *flags) as server, Client(server.grpc) as client:
            timings = [
                client.generate(
                    [100 + i] * _IDLE_PROMPT_TOKENS, max_tokens=65, min_tokens=65
                ).timing
                for i in range(4)
            ]
        step_s = statistics.median(each.decode_s / 64 for each in timings)
        token_s = statistics.median(each.prefill_s / _IDLE_PROMPT_TOKENS for each in timings)
        saved.write_text(json.dumps([step_s, token_s]))
    step_s, token_s = json.loads(saved.read_text())
    return step_s, token_s


def own_goodputs(
    model: str, workload: Workload, slos: Sequence[SloSpec], folder: Path
) -> dict[str, list[float]]:
    goodputs: dict[str, list[float]] = {name: [] for name in _NAMES[:3]}
    guess = _FIRST_RATE
    for slo in slos:
        default, unsplit, _ = servers.ours(model, slo, folder / "servers.log")
        for name, server in (("default", default), ("unsplit", unsplit)):
            with ServerTrials(server, server.first_flags, workload, folder).session() as trials:
                goodputs[name].append(trials.goodput(slo, guess))
            guess = goodputs["default"][-1] or guess
    # The fixed split is not told the SLO, so its runs count for every target.
    fixed = servers.ours(model, slos[0], folder / "servers.log")[-1]
    with ServerTrials(fixed, fixed.first_flags, workload, folder).session() as trials:
        guess = _FIXED_SPLIT_GUESS * (goodputs["default"][0] or _FIRST_RATE)
        goodputs["fixed split"] = [trials.goodput(slo, guess) for slo in slos]
    return goodputs


def vllm_goodputs(
    model: str, workload: Workload, slos: Sequence[SloSpec], chunks: Sequence[int], folder: Path
) -> list[float]:
    """Its goodput at each target, with the chunk size that is best for that target."""
    server, best = servers.peers(model, folder / "servers.log")[0], dict.fromkeys(slos, 0.0)
    for tokens in chunks:
        flags = f"{server.choices[0][0]} --max-num-batched-tokens {tokens}"
        with ServerTrials(server, flags, workload, folder).session() as trials:
            for slo in reversed(slos):
                # Low rates take longest, so a chunk size is dropped if it cannot beat the best.
                rate = best[slo] or _FIRST_VLLM_RATE
                run = trials.median_at(rate, slo)
                is_hopeless = slo.checks(run)[-1].ratio > 1.25  # A lower rate barely cuts the ITL.
                if slo_ratio(run, slo) <= 1 or not (best[slo] or is_hopeless):
                    best[slo] = max(best[slo], trials.goodput(slo, rate))
    return list(best.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument(
        "--idle-steps", type=float, nargs="+", default=(2.5, 6, 12), help="the ITL targets"
    )
    parser.add_argument("--workloads", type=Preset, nargs="+", default=list(reversed(Preset)))
    parser.add_argument("--vllm-chunks", type=int, nargs="*", default=(128, 64, 32, 16))
    parser.add_argument("--vllm-workloads", type=Preset, nargs="*", default=list(Preset))
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/splitting"),
        help="where results are saved and reused",
    )
    arguments = parser.parse_args()
    model, root = arguments.model, arguments.folder / Path(arguments.model).name
    root.mkdir(parents=True, exist_ok=True)
    step_s, token_s = idle_times_s(model, root)
    itls_s = [round(steps * step_s, 3) for steps in arguments.idle_steps]
    results = {}
    for preset in arguments.workloads:
        (folder := root / preset).mkdir(exist_ok=True)
        workload = preset_workload(preset, arguments.requests, seed=0).scaled(*_SCALES)
        p90_tokens = float(np.percentile([item.prompt_tokens for item in workload.items], 90))
        ttft_s = round(_TTFT_SLOWDOWN * p90_tokens * token_s, 1)
        slos = [SloSpec(ttft_s, itl_s) for itl_s in itls_s]
        goodputs = own_goodputs(model, workload, slos, folder)
        if preset in arguments.vllm_workloads:
            goodputs["vLLM"] = vllm_goodputs(model, workload, slos, arguments.vllm_chunks, folder)
        results[f"{preset}, with a TTFT of {ttft_s:g} s at p90"] = goodputs
    print(f"\nGoodput in requests/s. An idle step takes {step_s * 1e3:.1f} ms.")
    for title, goodputs in results.items():
        head = [title, *(f"ITL {itl_s * 1e3:.0f} ms" for itl_s in itls_s)]
        print(f"\n{table([head, *([name, *rates] for name, rates in goodputs.items())])}")
    goodput_chart.draw(results, itls_s, step_s, root / "goodput.png")
    print(f"\nThe chart is {root / 'goodput.png'}")


if __name__ == "__main__":
    main()
