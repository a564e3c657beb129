"""The flags that `loadtest` and `plan` share: the workload, its arrivals and the SLO."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from phasesplit_app.cli.groups import Group
from phasesplit_app.loadtest.workloads.arrivals import BURSTINESS, Arrivals, OfferedLoad, Schedule
from phasesplit_app.loadtest.workloads.conversations import as_conversations
from phasesplit_app.loadtest.workloads.edits import EditKind, edit_workload
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.workload import (
    MAX_REQUESTS,
    MAX_TOKENS,
    Conversations,
    Workload,
    synthetic,
)

_DEFAULT_REQUESTS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 100, 512, 128
_MESSAGE_TOKENS, _THINK_TIME_S, _MAX_TURNS = 64, 1.0, 10_000
_SMALLEST, _LARGEST = 1e-6, 1e6


def positive(value: float | None) -> float | None:
    if value is not None and not _SMALLEST <= value <= _LARGEST:  # NaN fails this too.
        raise BadParameter(f"{value} is not between {_SMALLEST:f} and {_LARGEST:,.0f}.")
    return value


def _zero_or_positive(value: float | None) -> float | None:
    return value and positive(value)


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


def _chosen_conversations(hidden: bool) -> Group:
    option = partial(Option, rich_help_panel="Conversations", hidden=hidden)
    count = partial(option, min=1, metavar="N")

    def build(
        turns: Annotated[
            int | None, count(min=2, max=_MAX_TURNS, help="Send conversations of this many turns.")
        ] = None,
        conversations: Annotated[
            int | None, count(max=MAX_REQUESTS, help="Keep this many conversations live.")
        ] = None,
        message_tokens: Annotated[
            int | None,
            count(max=MAX_TOKENS, help="Length of each later message.", show_default="64"),
        ] = None,
        think_time: Annotated[
            float | None,
            option(
                callback=_zero_or_positive,
                help="Seconds from a reply's end to the next turn.",
                show_default="1",
            ),
        ] = None,
    ) -> Conversations | None:
        if turns:
            think_time_s = _THINK_TIME_S if think_time is None else think_time
            message_tokens = message_tokens or _MESSAGE_TOKENS
            return Conversations(turns, message_tokens, think_time_s, conversations)
        if conversations or message_tokens or think_time is not None:
            raise BadParameter("--conversations, --message-tokens and --think-time need --turns.")
        return None

    return Group(build)


TraceReader = Callable[[Path, int | None, int], Workload]


def read_trace(path: Path, requests: int | None, default_output_tokens: int) -> Workload:
    from phasesplit_app.loadtest.workloads import traces  # Slow to import, and seldom needed.

    return traces.read_trace(path, requests, default_output_tokens)


def chosen_workload(
    default_count: int,
    samples_traces: bool = False,
    has_server: bool = False,
    read: TraceReader = read_trace,
) -> Group:
    """Without `has_server`, the workloads that depend on real replies are hidden and refused."""
    shown = f"{'a sample of' if samples_traces else 'a whole trace, or'} {default_count}"

    def build(
        *,
        trace: Annotated[
            Path | None, _workload(help="A file of lengths, or of real prompts.")
        ] = None,
        preset: Annotated[Preset | None, _workload(help="Use an Azure trace's lengths.")] = None,
        edit: Annotated[
            EditKind | None,
            _workload(help="Have texts repeated with a small change.", hidden=not has_server),
        ] = None,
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
        seed: Annotated[int, _workload(help="Seed for lengths, texts and arrival times.")] = 0,
        shape: Annotated[Conversations | None, _chosen_conversations(hidden=not has_server)] = None,
    ) -> Workload:
        if (shape or edit) and not has_server:
            flag = "--turns" if shape else "--edit"
            raise BadParameter(f"{flag} needs a server's replies, so only `loadtest` takes it.")
        if edit and (trace or preset or shared_prefix_tokens):
            raise BadParameter("--edit takes no --trace, --preset or --shared-prefix-tokens.")
        if shape and (trace or preset or edit or skip_longer_than):
            raise BadParameter("--turns takes no --trace, --preset, --edit or --skip-longer-than.")
        if shape and (prompt_scale, output_scale) != (1, 1):
            raise BadParameter("With --turns, give lengths in tokens instead of scaling them.")
        if sum(map(bool, (trace, preset, prompt_tokens or shared_prefix_tokens))) > 1:
            raise BadParameter("Choose one of --trace, --preset and --prompt-tokens.")
        if trace:
            workload = read(trace, requests, output_tokens or _OUTPUT_TOKENS)
            if requests:
                workload = workload.repeated_to(requests)
            elif samples_traces:
                workload = workload.sampled(default_count)
        elif preset:
            workload = preset_workload(preset, requests or default_count, seed)
        elif edit:
            lengths = (prompt_tokens or _PROMPT_TOKENS, output_tokens)
            workload = edit_workload(edit, requests or default_count, *lengths, seed)
        else:
            sizes = (prompt_tokens or _PROMPT_TOKENS, output_tokens or _OUTPUT_TOKENS)
            count = _default_turns(shape, default_count) if shape else default_count
            workload = synthetic(requests or count, *sizes, shared_prefix_tokens)
            workload = as_conversations(workload, shape) if shape else workload
        if output_tokens and (trace or preset) and not workload.has_real_prompts:
            raise BadParameter("This workload has its own output lengths. Use --output-scale.")
        workload = replace(workload.scaled(prompt_scale, output_scale), seed=seed, file=trace)
        return workload.without_longer_than(skip_longer_than) if skip_longer_than else workload

    return Group(build)


def _default_turns(shape: Conversations, at_least: int) -> int:
    """Count the turns of whole conversations: one for each live user, or else `at_least` turns."""
    return min(MAX_REQUESTS, shape.turns * (shape.live or math.ceil(at_least / shape.turns)))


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
    workload: Annotated[Workload, chosen_workload(_DEFAULT_REQUESTS, has_server=True)],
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
    live = workload.conversations.live if workload.conversations else None
    if (concurrency or live) and not (rate or arrivals):
        if time_scale != 1:
            flag = "--concurrency" if concurrency else "--conversations"
            raise BadParameter(f"--time-scale has no effect with {flag} alone.")
        if concurrency and workload.conversations and not live:
            shape = replace(workload.conversations, live=min(concurrency, len(workload.items)))
            workload = as_conversations(workload, shape)
        return OfferedLoad(workload, None, None, concurrency or live)
    if arrivals is None:
        is_timed = workload.items[0].arrival_s is not None
        arrivals = Arrivals.REPLAY if is_timed and not rate else Arrivals.POISSON
    schedule = schedule_of(workload, arrivals, burstiness)
    if arrivals == Arrivals.REPLAY and rate and not schedule.natural_rate:
        raise BadParameter("--rate cannot stretch a trace whose requests all arrive at once.")
    rate = rate or (schedule.natural_rate if arrivals == Arrivals.REPLAY else 1)
    return OfferedLoad(workload, schedule, rate and rate / time_scale, concurrency)


ChosenLoad = Annotated[OfferedLoad, Group(_load)]
