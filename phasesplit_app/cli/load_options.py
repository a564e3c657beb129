"""The flags that `loadtest` and `plan` share: the workload, its arrivals and the SLO."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from phasesplit_app.cli.groups import Group
from phasesplit_app.loadtest.workloads.arrivals import BURSTINESS, Arrivals, OfferedLoad, Schedule
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.workload import MAX_REQUESTS, MAX_TOKENS, Workload, synthetic

_DEFAULT_REQUESTS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 100, 512, 128
_SMALLEST, _LARGEST = 1e-6, 1e6


def positive(value: float | None) -> float | None:
    if value is not None and not _SMALLEST <= value <= _LARGEST:  # NaN fails this too.
        raise BadParameter(f"{value} is not between {_SMALLEST:f} and {_LARGEST:,.0f}.")
    return value


_workload = partial(Option, rich_help_panel="Workload")
_arrival = partial(Option, rich_help_panel="Arrivals")
_tokens = partial(_workload, min=1, max=MAX_TOKENS, metavar="N")
_positive = partial(_arrival, callback=positive)
_scale = partial(_workload, callback=positive)
slo_option = partial(Option, rich_help_panel="Latency SLO")
output_option = partial(Option, rich_help_panel="Output")
_limit = partial(slo_option, callback=positive)

TtftLimit = Annotated[float | None, _limit(help="Limit on p90 time to first token, in seconds.")]
ItlLimit = Annotated[float | None, _limit(help="Limit on p99 inter-token latency, in seconds.")]
ReportPath = Annotated[Path | None, output_option(help="Write an HTML report to this file.")]


def chosen_workload(default_count: int, samples_traces: bool = False) -> Group:
    shown = f"{'a sample of' if samples_traces else 'a whole trace, or'} {default_count}"

    def build(
        trace: Annotated[
            Path | None, _workload(help="Azure CSV, Mooncake JSONL, or JSONL of real prompts.")
        ] = None,
        preset: Annotated[Preset | None, _workload(help="Use an Azure trace's lengths.")] = None,
        prompt_tokens: Annotated[
            int | None, _tokens(help="Length of synthetic prompts.", show_default="512")
        ] = None,
        output_tokens: Annotated[
            int | None, _tokens(help="Output length, unless the trace has one.", show_default="128")
        ] = None,
        shared_prefix_tokens: Annotated[
            int, _tokens(min=0, help="Length of a prefix that all synthetic prompts share.")
        ] = 0,
        requests: Annotated[
            int | None,
            _workload(min=1, max=MAX_REQUESTS, help="How many requests.", show_default=shown),
        ] = None,
        prompt_scale: Annotated[float, _scale(help="Multiply prompt lengths by this.")] = 1,
        output_scale: Annotated[float, _scale(help="Multiply output lengths by this.")] = 1,
        skip_longer_than: Annotated[
            int | None, _tokens(help="Skip requests whose prompt plus output exceeds this.")
        ] = None,
        seed: Annotated[int, _workload(help="Seed for lengths and arrival times.")] = 0,
    ) -> Workload:
        if sum(map(bool, (trace, preset, prompt_tokens or shared_prefix_tokens))) > 1:
            raise BadParameter("Choose one of --trace, --preset and --prompt-tokens.")
        if trace:
            from phasesplit_app.loadtest.workloads.traces import read_trace

            workload = read_trace(trace, requests, output_tokens or _OUTPUT_TOKENS)
            if requests:
                workload = workload.repeated_to(requests)
            elif samples_traces:
                workload = workload.sampled(default_count)
        elif preset:
            workload = preset_workload(preset, requests or default_count, seed)
        else:
            sizes = (prompt_tokens or _PROMPT_TOKENS, output_tokens or _OUTPUT_TOKENS)
            workload = synthetic(requests or default_count, *sizes, shared_prefix_tokens)
        if output_tokens and (trace or preset) and not workload.has_real_prompts:
            raise BadParameter("This workload has its own output lengths. Use --output-scale.")
        workload = replace(workload.scaled(prompt_scale, output_scale), seed=seed, file=trace)
        return workload.without_longer_than(skip_longer_than) if skip_longer_than else workload

    return Group(build)


_burstiness = partial(_positive, min=0.01, max=20, show_default=f"{BURSTINESS:g}")
Burstiness = Annotated[
    float | None, _burstiness(help="Coefficient of variation of bursty inter-arrival times.")
]


def schedule_of(workload: Workload, arrivals: Arrivals, burstiness: float | None) -> Schedule:
    _check_burstiness(arrivals, burstiness)
    return Schedule(workload, arrivals, burstiness or BURSTINESS)


def _check_burstiness(arrivals: Arrivals | None, burstiness: float | None) -> None:
    if burstiness and arrivals != Arrivals.BURSTY:
        raise BadParameter("--burstiness needs --arrivals bursty.")


def _load(
    workload: Annotated[Workload, chosen_workload(_DEFAULT_REQUESTS)],
    rate: Annotated[
        float | None, _positive(help="Requests per second.", show_default="a trace's own, or 1")
    ] = None,
    arrivals: Annotated[
        Arrivals | None, _arrival(show_default="replay for a trace with no --rate, else poisson")
    ] = None,
    burstiness: Burstiness = None,
    time_scale: Annotated[float, _positive(help="Scale arrival times: 0.5 is twice as fast.")] = 1,
    concurrency: Annotated[
        int | None, _arrival(min=1, help="Requests to keep open. With --rate or --arrivals, a cap.")
    ] = None,
) -> OfferedLoad:
    _check_burstiness(arrivals, burstiness)
    if concurrency and not (rate or arrivals):
        if time_scale != 1:
            raise BadParameter("--time-scale has no effect with --concurrency alone.")
        return OfferedLoad(workload, None, None, concurrency)
    if arrivals is None:
        is_timed = workload.items[0].arrival_s is not None
        arrivals = Arrivals.REPLAY if is_timed and not rate else Arrivals.POISSON
    schedule = schedule_of(workload, arrivals, burstiness)
    if arrivals == Arrivals.REPLAY and rate and not schedule.natural_rate:
        raise BadParameter("--rate cannot stretch a trace whose requests all arrive at once.")
    rate = rate or (schedule.natural_rate if arrivals == Arrivals.REPLAY else 1)
    return OfferedLoad(workload, schedule, rate and rate / time_scale, concurrency)


ChosenLoad = Annotated[OfferedLoad, Group(_load)]
