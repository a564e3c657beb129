"""`make bench-peers`: phasesplit against other engines, on the same cores, weights and requests."""

import argparse
from collections.abc import Callable
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from benchmarks.sections import goodput, one_core
from benchmarks.support.processes import FIXED_SPLIT, running
from benchmarks.support.tables import summarize
from phasesplit import Client
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.traces import read_trace


def hand_off(model: str) -> str:
    with (
        running("serve", model, "--device", "cpu", "--no-log-requests", *FIXED_SPLIT) as server,
        Client(server.grpc) as client,
    ):
        replies = [client.generate([100] * 512, max_tokens=64, min_tokens=64) for _ in range(6)]
    timings = [reply.timing for reply in replies[1:]]
    waits_ms = [each.transfer_s * 1e3 for each in timings]
    percents = [100 * each.transfer_s / sum(vars(each).values()) for each in timings]
    return (
        f"After a prefill of 512 tokens, the hand-off takes {summarize(waits_ms, 1)} ms more: "
        f"{summarize(percents, 2)}% of a request with 64 tokens out."
    )


def main() -> None:
    sections: dict[str, Callable[[], str]] = {
        "engine": lambda: one_core.compare_engines(model, arguments.rounds, arguments.transformers),
        "scaling": lambda: one_core.scaling(model),
        "hand-off": lambda: hand_off(model),
        "goodput": lambda: goodput.compare_servers(
            model, workload.scaled(1 / 4, 1 / 2), folder, arguments.looser, arguments.repeats
        ),
        "start-up": lambda: goodput.start_up(model, folder),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--rounds", type=int, default=3, help="rounds of the engine section")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--repeats", type=int, default=3, help="runs at each server's goodput")
    parser.add_argument(
        "--looser",
        type=int,
        choices=goodput.SLO_MULTIPLES,
        default=1,
        help="multiply the SLO's limits by at least this",
    )
    parser.add_argument(
        "--trace", type=Path, help="use this trace instead of the conversation preset"
    )
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/peers"),
        help="where results are saved and reused",
    )
    arguments = parser.parse_args()
    disable_progress_bars()
    model = arguments.model
    if arguments.trace:
        workload = read_trace(arguments.trace, arguments.requests, 1)
    else:
        workload = preset_workload(Preset.CONVERSATION, arguments.requests, seed=0)
    source = arguments.trace.stem if arguments.trace else "preset"
    folder = arguments.folder / Path(model).name / f"{source}-{arguments.requests}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        if (saved := folder / f"{name}.md").exists():
            print(f"\nFrom an earlier run. To measure again, delete {folder} or name a --folder.")
        else:
            saved.write_text(sections[name]())
        print(f"\n## {name}, in {saved}\n\n{saved.read_text()}\n", flush=True)


if __name__ == "__main__":
    main()
