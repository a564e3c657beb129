"""Formats a plan as tables and sentences, for both the terminal and the HTML report."""

from phasesplit.core.host.machine import format_bytes
from phasesplit_app.loadtest.metrics import LATENCY_NAMES
from phasesplit_app.loadtest.reporting.summary import Table, format_cost, format_seconds
from phasesplit_app.loadtest.slo import SloCheck
from phasesplit_app.planner.hardware import TimesSource
from phasesplit_app.planner.limits import ADVICE, missed_trial
from phasesplit_app.planner.overheads import BUSY_CORES
from phasesplit_app.planner.plan import Plan
from phasesplit_app.planner.search import Candidate

_SOURCES = {
    TimesSource.PROFILE: "measured, from a profile",
    TimesSource.CSV: "measured, from a CSV",
    TimesSource.ESTIMATE: "estimated from the config and the GPU's data sheet",
}


def label(plan: Plan) -> str:
    """The word that goes with each of the plan's figures."""
    return "Estimated" if plan.is_estimated else "Simulated"


def hourly_cost(plan: Plan, price: float) -> str:
    if plan.cost_unit == "USD":
        return f"{format_cost(price)} per hour"
    return f"{price:,g} {plan.cost_unit.removesuffix('-hours')}{'s' * (price != 1)}"


def _cost(plan: Plan, cost: float | None) -> str:
    if not cost:
        return "-"
    if plan.cost_unit == "USD":
        return format_cost(cost)
    return f"{cost:,.0f} {plan.cost_unit}" if cost >= 100 else f"{cost:.3g} {plan.cost_unit}"


def settings_table(plan: Plan) -> Table:
    scenario, slo = plan.scenario, plan.scenario.slo
    limits = (("TTFT at p90", slo.ttft_s), ("ITL at p99", slo.token_gap_s))
    targets = [f"{format_seconds(limit_s)} {name}" for name, limit_s in limits if limit_s]
    workload = scenario.workload
    left_out = f", {workload.left_out:,} more left out" * bool(workload.left_out)
    sample = f", a sample of its {workload.sampled_from:,}" * bool(workload.sampled_from)
    sources = dict.fromkeys(_SOURCES[each.step_times_source] for each in scenario.hardware)
    rows = [
        ("Model", scenario.hardware[0].model),
        ("Step times", "; ".join(sources)),
        ("Workload", f"{workload.name}: {len(workload.items):,} requests{sample}{left_out}"),
        ("Arrivals", f"{scenario.schedule.name}, seed {workload.seed}"),
        ("SLO", ", ".join(targets + ["Splitwise's slowdowns"] * bool(slo.idle))),
        ("Policy when split", scenario.policy),
    ]
    if (shown := plan.recommended) and scenario.size.workload_requests:
        machines, trial = sum(shown.layout[:3]), shown.trial
        part = f"{trial.machine_share * machines:.0f} of its {machines} machines"
        rows.append(("Recommended layout's trial", f"{trial.requests:,} requests, on {part}"))
    for pool, machine in zip(("Prefill", "Decode"), scenario.hardware, strict=True):
        kv = f"KV for {machine.kv_tokens:,} tokens of {format_bytes(machine.kv_token_bytes)}"
        link = f"{machine.link_bytes_per_s / 1e9:g} GB/s link"
        price = hourly_cost(plan, machine.price_per_hour) if machine.price_is_known else "no price"
        rows.append((f"{pool} machine", f"{machine.description}, {kv}, {link}, {price}"))
    if load := plan.router_load:
        alone, most = load.max_gpus_one_process, load.max_gpus_with_frontends
        limit = f"{alone:,} GPUs or CPU workers as one process, {most:,} with --frontends"
        rows.append(("Router's limit, projected", limit))
    return Table(("Settings", ""), rows)


def answer_table(plan: Plan) -> Table:
    return _table(plan, label(plan), _compared(plan))


def splits_table(plan: Plan) -> Table:
    return _table(plan, f"{label(plan)} splits", plan.answer.splits)


def latency_table(plan: Plan) -> Table:
    """The latencies of each layout that met the SLO, at the rate in its row of the answer."""
    rows = []
    for each in (each for each in _compared(plan) if each.rate):
        for index, (key, name) in enumerate(LATENCY_NAMES.items()):
            spread = vars(each.trial.latencies_s[key]).values()
            rows.append(["" if index else _name(plan, each), name, *map(format_seconds, spread)])
    return Table((f"{label(plan)} latencies", "", "p50", "p90", "p99"), rows)


def slo_table(plan: Plan) -> Table:
    """The recommended layout's checks or, if there is none, those of the best split's miss."""
    shown = plan.recommended or plan.answer.best
    rows = [
        (check.label, *_amounts(check), "met" if check.met else "missed")
        for check in shown.trial.checks
    ]
    title = f"{shown.layout.name}, at {shown.trial.rate:.4g} requests/s"
    return Table((title, label(plan), "Limit", ""), rows)


def _amounts(check: SloCheck) -> list[str]:
    def amount(value: float | None) -> str:
        if check.unit == "s" or value is None:
            return format_seconds(value)
        if check.unit == "x":
            return f"{value:.2f}x"
        return f"{max(value, 0):.3f} {check.unit}" if check.unit else f"{value:,.0f}"

    return [amount(check.measured), amount(check.limit)]


def _compared(plan: Plan) -> list[Candidate]:
    return [plan.answer.best, plan.answer.unsplit, plan.answer.unchunked]


def _name(plan: Plan, candidate: Candidate) -> str:
    (first, second), layout = plan.scenario.hardware, candidate.layout
    if layout.mixed and (first is not second or plan.scenario.unsplit_hardware):
        return f"{layout.name}, on {plan.scenario.mixed_hardware(layout).description}"
    return layout.name


def _table(plan: Plan, title: str, candidates: list[Candidate]) -> Table:
    def row(candidate: Candidate) -> list[str]:
        return [
            _name(plan, candidate),
            f"{candidate.rate:.4g}" if candidate.rate else "missed",
            hourly_cost(plan, candidate.price_per_hour),
            _cost(plan, plan.cost_per_million(candidate)),
            _cost(plan, plan.cost_per_million(candidate, with_prompts=False)),
            plan.limit(candidate) or "-",
        ]

    costs = ("Cost", "Per 1M tokens", "Per 1M output")
    return Table((title, "Requests/s", *costs, "Limited by"), list(map(row, candidates)))


def verdict(plan: Plan) -> list[str]:
    answer = plan.answer
    best, unsplit = answer.best, plan.best_unsplit
    if plan.recommended is None:
        rate = f"at {plan.asked_rate:g} requests/s" if plan.asked_rate else "at any rate"
        lines = [f"No layout that was simulated meets the SLO {rate}."]
    elif not unsplit.rate:
        lines = ["Splitting helps: unsplit serving misses the SLO."]
    elif not best.rate:
        lines = ["Splitting does not help: no split meets the SLO."]
    else:
        ratio = f"{best.rate / unsplit.rate:.2f}x the goodput"
        if plan.asked_rate:
            ratio = f"{best.price_per_hour / unsplit.price_per_hour:.2f}x the cost"
        helps = "helps" if plan.splitting_helps else "does not help"
        basis = "by estimate" if plan.is_estimated else "in simulation"
        lines = [f"Splitting {helps}: {basis}, {best.layout.name} has {ratio} of unsplit."]
    if answer.is_link_the_limit:
        lines.append("The link is the bottleneck: instant KV transfer would gain over 10%.")
    shown = plan.recommended or best
    if (limit := plan.limit(shown)) and (miss := missed_trial(shown)):
        when = "With one machine fewer" if plan.asked_rate else f"At {miss.rate:.4g} requests/s"
        measured, allowed = _amounts(check := miss.limiting_check)
        lines.append(
            f"{shown.layout.name} is limited by {limit}. {when if shown.rate else 'At best'}, it "
            f"misses the SLO ({check.label}: {measured}, over {allowed}). {ADVICE[limit]}"
        )
    if (load := plan.router_load) and load.scheduler_cores > BUSY_CORES:
        most = shown.rate * BUSY_CORES / load.scheduler_cores
        lines.append(f"The router would limit it sooner: one serves about {most:.0f} requests/s.")
    if best.rate and abs((mean := best.trial.mean_prefill_workers) - best.layout.prefill) >= 1:
        lines.append(f"The policy changes workers' roles: on average, {mean:.0f} did prefill.")
    return lines


def instructions(plan: Plan) -> list[str]:
    if not (plan.serve_command and plan.node_counts):
        return []
    heading = "# On a cluster, set these in cluster.yaml's available_node_types:"
    counts = (f"#   {k}: min_workers and max_workers of {n}" for k, n in plan.node_counts.items())
    lines = [plan.serve_command, "", heading, *counts]
    assert plan.recommended
    for role, _, machine in plan.scenario.pools(plan.recommended.layout):
        if (gpus := machine.tensor_parallel) > 1:
            lines.append(f"# These counts assume one {role} worker on a node of {gpus} GPUs.")
    return lines
