"""A plan as text, which the terminal and the report both show."""

from phasesplit.core.machine import format_bytes
from phasesplit_app.loadtest.reporting.summary import Table, format_cost, format_seconds
from phasesplit_app.planner.plan import Plan
from phasesplit_app.planner.search import Candidate


def settings_table(plan: Plan) -> Table:
    scenario, slo = plan.scenario, plan.scenario.slo
    limits = (("first token at p90", slo.ttft_s), ("gap at p99", slo.token_gap_s))
    targets = [f"{format_seconds(limit_s)} {name}" for name, limit_s in limits if limit_s]
    workload = scenario.workload
    left_out = f", {workload.left_out:,} more left out" * bool(workload.left_out)
    sample = f", a sample of its {workload.sampled_from:,}" * bool(workload.sampled_from)
    rows = [
        ("Model", scenario.hardware[0].model),
        ("Workload", f"{workload.name}: {len(workload.items):,} requests{sample}{left_out}"),
        ("Arrivals", f"{scenario.schedule.name}, seed {workload.seed}"),
        ("Objective", ", ".join(targets + ["Splitwise's slowdowns"] * bool(slo.idle))),
        ("Policy of the split", scenario.policy),
    ]
    for pool, machine in zip(("Prefill", "Decode"), scenario.hardware, strict=True):
        name = f"{machine.tensor_parallel} x " * (machine.tensor_parallel > 1) + machine.name
        kv = f"KV for {machine.kv_tokens:,} tokens of {format_bytes(machine.kv_token_bytes)}"
        link = f"{machine.link_bytes_per_s / 1e9:g} GB/s link"
        price = f"{format_cost(machine.price_per_hour)} per hour"
        rows.append((f"{pool} machine", f"{name}, {kv}, {link}, {price}"))
    return Table(("Settings", ""), rows)


def answer_table(plan: Plan) -> Table:
    answer = plan.answer
    return _table(plan, "Simulated", [answer.best, answer.unsplit, answer.unchunked])


def splits_table(plan: Plan) -> Table:
    return _table(plan, "Simulated splits", plan.answer.splits)


def _table(plan: Plan, title: str, candidates: list[Candidate]) -> Table:
    first, second = plan.scenario.hardware

    def row(candidate: Candidate) -> list[str]:
        layout, cost = candidate.layout, plan.cost_per_million(candidate)
        machine = plan.scenario.hardware[layout.mixed_pool]
        limit = candidate.miss if candidate.rate else candidate.trial
        return [
            layout.name + f", on {machine.name}" * (first is not second and layout.mixed > 0),
            f"{candidate.rate:.4g}" if candidate.rate else "missed",
            f"{candidate.price_per_hour:,.6g}",
            f"{cost:.3g}" if cost else "-",
            limit.limiting_check.name if limit else "-",
        ]

    header = (title, "Requests/s", "Cost an hour", "Per million tokens", "Limited by")
    return Table(header, list(map(row, candidates)))


def verdict(plan: Plan) -> list[str]:
    answer = plan.answer
    best, unsplit = answer.best, plan.best_unsplit
    if plan.recommended is None:
        lines = [
            f"No layout that was simulated meets the objective at {best.trial.rate:.3g} requests "
            "a second. Loosen it, or change hardware."
        ]
    elif not (best.rate and unsplit.rate):
        lines = [
            "Splitting helps: unsplit serving misses the SLO."
            if best.rate
            else "Splitting does not help: no split meets the SLO."
        ]
    else:
        ratio = f"carries {best.rate / unsplit.rate:.2f} times the requests"
        if plan.asked_rate:
            ratio = f"costs {best.price_per_hour / unsplit.price_per_hour:.2f} times as much"
        pays = "pays" if plan.splitting_helps else "does not pay"
        lines = [f"Splitting {pays}: in simulation, {best.layout.name} {ratio} as unsplit serving."]
    if answer.is_link_the_limit:
        lines.append("The link is the bottleneck: with instant KV transfer, it is over 10% better.")
    if best.rate and abs((mean := best.trial.mean_prefill_workers) - best.layout.prefill) >= 1:
        lines.append(f"The policy moves workers: on average {mean:.0f} of that split did prefill.")
    if plan.tensor_parallel > 1:
        lines.append(
            f"This cannot be served yet: it needs {plan.tensor_parallel} GPUs for each worker, "
            "and a worker has one."
        )
    return lines


def instructions(plan: Plan) -> list[str]:
    if not (plan.serve_command and plan.node_counts):
        return []
    heading = "# On a cluster, set these in cluster.yaml's available_node_types:"
    counts = (f"#   {k}: min_workers and max_workers of {n}" for k, n in plan.node_counts.items())
    return [plan.serve_command, "", heading, *counts]
