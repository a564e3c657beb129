"""`phasesplit profile` and `phasesplit plan`."""

import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Exit, Option

from phasesplit_app.cli import load_options, options
from phasesplit_app.cli.groups import Group
from phasesplit_app.cli.load_options import output_option, positive, slo_option
from phasesplit_app.cli.loadtest import SLO_MISSED
from phasesplit_app.cli.plan_options import Fleet, WorkloadSource, read_fleet, workload_source
from phasesplit_app.cli.terminal import progress_line, say, show_table, stage, write_result
from phasesplit_app.files.outputs import (
    STANDARD_OUTPUT,
    check_outputs,
    independent_outputs,
    write_output,
)
from phasesplit_app.loadtest.slo import SloPreset, SloSpec
from phasesplit_app.loadtest.workloads.arrivals import Arrivals
from phasesplit_app.loadtest.workloads.workload import Workload
from phasesplit_app.planner import summary
from phasesplit_app.planner.degrees import search_degrees
from phasesplit_app.planner.first_guess import trial_size
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.plan import Plan, check_fits
from phasesplit_app.planner.processes import simulation_pool
from phasesplit_app.planner.search import MAX_MACHINES, Candidate, Question, SearchResult
from phasesplit_app.planner.trial import Layout, Scenario, Trial, with_splitwise_slo
from router.scheduling.policies import PolicyName

_question = partial(Option, rich_help_panel="Question")


def profile(
    model: options.Model,
    output: Annotated[Path, Option(help="Output file (- for stdout).")] = Path("profile.json"),
    context_tokens: Annotated[int, Option(min=1, help="The longest context to time.")] = 8192,
    rounds: Annotated[int, Option(min=1, max=100, help="Timings to take of each step.")] = 5,
    *,
    settings: options.Engine,
) -> None:
    """Time one worker's steps on this machine, for `plan`."""
    check_outputs([output])
    with stage(f"Loading {model}"):
        from phasesplit_app.planner.timings.profiler import measure
        from phasesplit_app.worker import start_engine

        engine = start_engine(model, settings)
    say(engine.describe())
    with progress_line() as show, closing(engine.followers):
        measured = asyncio.run(measure(model, engine, settings, context_tokens, rounds, show))
    write_output(output, measured.as_json())
    say(f"The profile of one worker on {measured.hardware} is in {output}.")


def plan(
    *,
    machines: Annotated[
        int | None,
        _question(min=2, max=MAX_MACHINES, help="Find the best split of this many machines."),
    ] = None,
    budget: Annotated[
        float | None,
        _question(callback=positive, help="Find the best cluster at this hourly cost."),
    ] = None,
    rate: Annotated[
        float | None,
        _question(callback=positive, help="Find the cheapest for this many requests/s."),
    ] = None,
    policy: Annotated[PolicyName, _question(help="The split's policy.")] = PolicyName.ADAPTIVE,
    fleet: Annotated[Fleet, Group(read_fleet)],
    source: Annotated[WorkloadSource, workload_source()],
    arrivals: Annotated[
        Arrivals,
        Option(rich_help_panel="Arrivals", help="replay uses a trace's own times, scaled."),
    ] = Arrivals.POISSON,
    burstiness: load_options.Burstiness = None,
    ttft: load_options.TtftLimit = None,
    token_gap: load_options.ItlLimit = None,
    objective: Annotated[
        SloPreset | None,
        slo_option(help="Limit slowdowns over an idle machine. The default if no limit is given."),
    ] = None,
    json: Annotated[Path | None, output_option(help="Save the plan here (- for stdout).")] = None,
    report: load_options.ReportPath = None,
) -> None:
    """Simulate how many machines each pool needs, and whether splitting helps."""

    if sum(map(bool, (machines, budget, rate))) != 1:
        raise BadParameter("Give exactly one of --machines N, --budget COST and --rate R.")
    workload, question = source.default, Question(machines, budget, rate)
    check_outputs([json, report], [workload.file, *fleet.files])
    if fleet.reference is not fleet.prefill and (ttft or token_gap) and not objective:
        raise BadParameter("--reference-hardware is for --objective splitwise.")

    def scenario_of(workload: Workload) -> Scenario:
        if not (schedule := load_options.schedule_of(workload, arrivals, burstiness)).natural_rate:
            raise BadParameter("A plan needs several requests that arrive at different times.")
        slo = SloSpec(ttft, token_gap)
        scenario = Scenario(workload, schedule, slo, policy, (fleet.prefill, fleet.decode))
        check_fits(scenario)
        if objective or not slo:
            return replace(scenario, slo=with_splitwise_slo(slo, workload, fleet.reference))
        return scenario

    scenario = scenario_of(workload)
    size = trial_size(scenario, question.guessed_rate(scenario))
    if size.workload_requests and not source.has_fixed_length:
        longer = source.extended_to(size.workload_requests, arrivals)
        scenario = replace(scenario_of(longer), size=size)
    # A number of machines says nothing about their size, so only costs can compare degrees.
    alternatives = ([], []) if machines else fleet.alternatives
    result = Plan(*_search(question, scenario, alternatives), rate)
    _present(result, json, report)
    if result.recommended is None:
        raise Exit(SLO_MISSED)


def _search(
    question: Question, scenario: Scenario, alternatives: tuple[list[Hardware], list[Hardware]]
) -> tuple[Scenario, SearchResult]:
    def name_of(scenario: Scenario, layout: Layout) -> str:
        machines = dict.fromkeys(each.description for _, _, each in scenario.pools(layout))
        return layout.name + f" on {' and '.join(machines)}" * any(alternatives)

    def on_candidate(scenario: Scenario, candidate: Candidate) -> None:
        found = f"{candidate.rate:g} requests/s" if candidate.rate else "missed the SLO"
        say(f"Simulated {name_of(scenario, candidate.layout)}: {found}", style="dim")

    with simulation_pool(scenario) as simulate, progress_line() as show:

        def shown(scenario: Scenario, layout: Layout, rate: float) -> Trial:
            show(f"Simulating {name_of(scenario, layout)} at {rate:g} requests/s")
            return simulate(scenario, layout, rate)

        search_of = partial(question.search, simulate=shown, on_candidate=on_candidate)
        return search_degrees(scenario, alternatives, search_of)


def _present(result: Plan, json: Path | None, report: Path | None) -> None:
    try:
        _show(result, to_stderr=STANDARD_OUTPUT in (json, report))
    finally:  # Save it even if standard output fails.
        _save(result, json, report)


def _show(result: Plan, to_stderr: bool) -> None:
    latencies = summary.latency_table if result.recommended else summary.slo_table
    for table in (summary.settings_table(result), summary.answer_table(result), latencies(result)):
        show_table(*table, to_stderr)
    instructions = summary.instructions(result)
    text = "\n".join([*summary.verdict(result), *[""] * bool(instructions), *instructions])
    if to_stderr:
        say(text)
    else:
        write_result(f"{text}\n")
    for warning in result.warnings():
        say(f"warning: {warning}", style="yellow")


def _save(result: Plan, json: Path | None, report: Path | None) -> None:
    with independent_outputs() as write:
        if json:
            write(json, result.as_json())
        if report:
            from phasesplit_app.planner.report import render_plan

            if write(report, render_plan(result).encode(errors="replace")):
                say(f"The report is in {report}.")
