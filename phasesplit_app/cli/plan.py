"""`phasesplit profile` and `phasesplit plan`."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Exit, Option

from phasesplit_app.cli import load_options, options
from phasesplit_app.cli.groups import Group
from phasesplit_app.cli.load_options import chosen_workload, output_option, positive, slo_option
from phasesplit_app.cli.loadtest import SLO_MISSED
from phasesplit_app.cli.plan_options import Fleet, read_fleet
from phasesplit_app.cli.terminal import progress_line, say, show_table, stage, write_result
from phasesplit_app.files.outputs import STANDARD_OUTPUT, check_outputs, write_output
from phasesplit_app.loadtest.slo import SloPreset, SloSpec
from phasesplit_app.loadtest.workloads.arrivals import Arrivals
from phasesplit_app.loadtest.workloads.workload import Workload
from phasesplit_app.planner import summary
from phasesplit_app.planner.degrees import search_degrees
from phasesplit_app.planner.plan import Plan, check_fits
from phasesplit_app.planner.processes import simulation_pool
from phasesplit_app.planner.search import MAX_MACHINES, Candidate, Search, SearchResult
from phasesplit_app.planner.trial import Layout, Scenario, Trial, with_splitwise_slo
from router.scheduling.policies import PolicyName

_DEFAULT_REQUESTS = 3000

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
        from phasesplit_app.planner.profiler import measure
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
    workload: Annotated[Workload, chosen_workload(_DEFAULT_REQUESTS, samples_traces=True)],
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
    check_outputs([json, report], [workload.file, *fleet.files])
    if not (schedule := load_options.schedule_of(workload, arrivals, burstiness)).natural_rate:
        raise BadParameter("A plan needs several requests that arrive at different times.")
    slo = SloSpec(ttft, token_gap)
    scenario = Scenario(workload, schedule, slo, policy, (fleet.prefill, fleet.decode))
    check_fits(scenario)
    if objective or not slo:
        scenario = replace(scenario, slo=with_splitwise_slo(slo, workload, fleet.reference))
    elif fleet.reference is not fleet.prefill:
        raise BadParameter("--reference-hardware is for --objective splitwise.")
    # A number of machines says nothing about their size, so only costs can compare degrees.
    alternatives = ([], []) if machines else fleet.alternatives
    search = partial(_search, machines, budget, rate)
    result = Plan(*search_degrees(scenario, alternatives, search, is_for_rate=bool(rate)), rate)
    _present(result, json, report)
    if result.recommended is None:
        raise Exit(SLO_MISSED)


def _search(
    machines: int | None,
    budget: float | None,
    rate: float | None,
    scenario: Scenario,
    unsplit_pools: Sequence[int],
) -> SearchResult:
    if (degrees := [each.tensor_parallel for each in scenario.hardware]) != [1, 1]:
        say("With tensor-parallel degrees of {} for prefill and {} for decode:".format(*degrees))
    with simulation_pool(scenario) as simulate, progress_line() as show:

        def shown(layout: Layout, rate: float) -> Trial:
            show(f"Simulating {layout.name} at {rate:g} requests/s")
            return simulate(layout, rate)

        def on_candidate(candidate: Candidate) -> None:
            found = f"{candidate.rate:g} requests/s" if candidate.rate else "missed the SLO"
            say(f"Simulated {candidate.layout.name}: {found}", style="dim")

        search = Search(scenario, shown, on_candidate, unsplit_pools)
        if rate:
            return search.for_rate(rate)
        return search.with_budget(budget) if budget else search.with_machines(machines or 0)


def _present(result: Plan, json: Path | None, report: Path | None) -> None:

    to_stderr = STANDARD_OUTPUT in (json, report)
    for table in (summary.settings_table(result), summary.answer_table(result)):
        show_table(*table, to_stderr)
    instructions = summary.instructions(result)
    text = "\n".join([*summary.verdict(result), *[""] * bool(instructions), *instructions])
    if to_stderr:
        say(text)
    else:
        write_result(f"{text}\n")
    for warning in result.warnings():
        say(f"warning: {warning}", style="yellow")
    if json:
        write_output(json, result.as_json())
    if report:
        from phasesplit_app.planner.report import render_plan

        write_output(report, render_plan(result).encode(errors="replace"))
        say(f"The report is in {report}.")
