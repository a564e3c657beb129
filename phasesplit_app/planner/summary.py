"""Formats a plan as tables and sentences, for both the terminal and the HTML report."""

from phasesplit.core.machine import format_bytes
from phasesplit_app.loadtest.reporting.summary import Table, format_cost, format_seconds
from phasesplit_app.planner.plan import Plan
from phasesplit_app.planner.search import Candidate


def settings_table(plan: Plan) -> Table:
    scenario, slo = plan.scenario, plan.scenario.slo
    limits = (("TTFT at p90", slo.ttft_s), ("ITL at p99", slo.token_gap_s))
    targets = [f"{format_seconds(limit_s)} {name}" for name, limit_s in limits if limit_s]
    workload = scenario.workload
    left_out = f", {workload.left_out:,} more left out" * bool(workload.left_out)
    sample = f", a sample of its {workload.sampled_from:,}" * bool(workload.sampled_from)
    rows = [
        ("Model", scenario.hardware[0].model),
        ("Workload", f"{workload.name}: {len(workload.items):,} requests{sample}{left_out}"),
        ("Arrivals", f"{scenario.schedule.name}, seed {workload.seed}"),
        ("SLO", ", ".join(targets + ["Splitwise's slowdowns"] * bool(slo.idle))),
        ("Policy when split", scenario.policy),
    ]
    for pool, machine in zip(("Prefill", "Decode"), scenario.hardware, strict=True):
        kv = f"KV for {machine.kv_tokens:,} tokens of {format_bytes(machine.kv_token_bytes)}"
        link = f"{machine.link_bytes_per_s / 1e9:g} GB/s link"
        price = f"{format_cost(machine.price_per_hour)} per hour"
        rows.append((f"{pool} machine", f"{machine.description}, {kv}, {link}, {price}"))
    if load := plan.router_load:
        alone, most = load.max_gpus_one_process, load.max_gpus_with_frontends
        limit = f"{alone:,} GPUs or CPU workers as one process, {most:,} with --frontends"
        rows.append(("Router's limit, projected", limit))
    return Table(("Settings", ""), rows)


def answer_table(plan: Plan) -> Table:
    answer = plan.answer
    return _table(plan, "Simulated", [answer.best, answer.unsplit, answer.unchunked])


def splits_table(plan: Plan) -> Table:
    return _table(plan, "Simulated splits", plan.answer.splits)


def _table(plan: Plan, title: str, candidates: list[Candidate]) -> Table:
    first, second = plan.scenario.hardware
    has_choice = first is not second or bool(plan.scenario.unsplit_hardware)

    def row(candidate: Candidate) -> list[str]:
        layout, cost = candidate.layout, plan.cost_per_million(candidate)
        machine = plan.scenario.mixed_hardware(layout)
        limit = candidate.miss if candidate.rate else candidate.trial
        return [
            layout.name + f", on {machine.description}" * (has_choice and layout.mixed > 0),
            f"{candidate.rate:.4g}" if candidate.rate else "missed",
            format_cost(candidate.price_per_hour),
            format_cost(cost) if cost else "-",
            limit.limiting_check.label if limit else "-",
        ]

    header = (title, "Requests/s", "Cost per hour", "Cost per million tokens", "Limited by")
    return Table(header, list(map(row, candidates)))


def verdict(plan: Plan) -> list[str]:
    answer = plan.answer
    best, unsplit = answer.best, plan.best_unsplit
    if plan.recommended is None:
        lines = [
            f"No layout that was simulated meets the SLO at {best.trial.rate:.3g} requests/s. "
            "Loosen the SLO, or choose other hardware."
        ]
    elif not unsplit.rate:
        lines = ["Splitting helps: unsplit serving misses the SLO."]
    elif not best.rate:
        lines = ["Splitting does not help: no split meets the SLO."]
    else:
        ratio = f"{best.rate / unsplit.rate:.2f}x the goodput"
        if plan.asked_rate:
            ratio = f"{best.price_per_hour / unsplit.price_per_hour:.2f}x the cost"
        helps = "helps" if plan.splitting_helps else "does not help"
        lines = [f"Splitting {helps}: in simulation, {best.layout.name} has {ratio} of unsplit."]
    if answer.is_link_the_limit:
        lines.append("The link is the bottleneck: instant KV transfer would gain over 10%.")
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
