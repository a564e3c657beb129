"""Formats results as tables and sentences, for both the terminal and the HTML report."""

from collections.abc import Sequence
from typing import NamedTuple

from phasesplit_app.loadtest.metrics import LATENCY_NAMES, Percentiles, RunMetrics, metrics_of
from phasesplit_app.loadtest.result import Result, WorkloadSummary
from phasesplit_app.loadtest.slo import SloCheck


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def format_cost(dollars: float) -> str:
    return f"${dollars:,.{2 if dollars >= 0.1 else 4}f}"


def verdict(result: Result) -> str:
    if result.fell_behind:
        rate = metrics_of(result.main_run).requests_per_s
        return f"Goodput: {_goodput(result)} requests/s, but only {rate:.3g} requests/s completed."
    if result.goodput:
        return f"Goodput: {_goodput(result)} requests/s."
    if result.main_run.interrupted:
        return "Interrupted."
    if result.objective_met is None:
        return "No SLO was set. See --ttft, --token-gap and --objective."
    if result.is_sweep:
        return "No rate that was tried met the SLO."
    return f"The SLO was {'met' if result.objective_met else 'missed'}."


def workload_table(workload: WorkloadSummary) -> Table:
    def lengths(total: int, spread: Percentiles) -> str:
        return f"{total:,} (p50 {spread.p50:,.0f}, p90 {spread.p90:,.0f}, p99 {spread.p99:,.0f})"

    about = "about " * workload.prompt_tokens_are_estimated
    left_out = f", and {workload.left_out:,} left out as too long" * bool(workload.left_out)
    rows = [
        ("Requests", f"{workload.requests:,}{left_out}"),
        ("Prompt tokens", about + lengths(workload.prompt_tokens, workload.prompt_length)),
        ("Output tokens", lengths(workload.output_tokens, workload.output_length)),
        ("Longest request", f"{about}{workload.longest_request_tokens:,} tokens"),
        ("Arrivals", f"{workload.arrivals}, seed {workload.seed}"),
    ]
    if rate := workload.rate:
        span = format_seconds((workload.requests - 1) / rate)
        rows.append(("Rate", f"{rate:.3g} requests/s, over {span}"))
    if workload.reusable_prefix_share:
        rows.append(("Cacheable prefixes", f"{workload.reusable_prefix_share:.1%} of tokens"))
    return Table(("Workload", workload.name), rows)


def result_tables(result: Result) -> list[Table]:
    run = result.main_run
    metrics = metrics_of(run, result.price_per_hour)
    tables = [_sweep_table(result)] if result.is_sweep else []
    spreads = [(label, getattr(metrics, name)) for name, label in LATENCY_NAMES.items()]
    spreads += [(f"  in {name[:-2]}", spread) for name, spread in metrics.stages.items()]
    rows = [(label, *map(format_seconds, vars(spread).values())) for label, spread in spreads]
    tables.append(Table((run.name, "p50", "p90", "p99"), rows))
    tables.append(Table(("Totals", ""), _totals(metrics)))
    if result.objective:
        rows = [_check_row(check) for check in result.objective.checks(run)]
        tables.append(Table(("SLO", "measured", "limit", ""), rows))
    return tables


def comparison_table(results: Sequence[Result]) -> Table:
    rows = [
        (
            result.label,
            _goodput(result),
            result.main_run.name,
            *_key_metrics(metrics_of(result.main_run)),
            {True: "met", False: "missed", None: "-"}[result.objective_met],
        )
        for result in results
    ]
    return Table(("Server", "goodput", "load", *_KEY_METRICS, "SLO"), rows)


def all_warnings(result: Result) -> list[str]:
    warnings = result.notes + _goodput_warnings(result)
    for run in result.runs:
        prefix = f"At {run.name}: " if result.is_sweep else ""
        warnings += [prefix + warning for warning in metrics_of(run).warnings]
    return warnings


def comparison_warning(results: Sequence[Result]) -> str:
    """Name what differs between the results and makes comparing them unfair, or return ""."""
    aspects: dict[str, set[object]] = {
        "workloads or seeds": {
            (each.requests, each.prompt_tokens, each.output_tokens, each.arrivals, each.seed)
            for each in (result.workload for result in results)
        },
        "SLOs": {
            (each.ttft_s, each.token_gap_s, bool(each.idle))
            for each in (result.objective for result in results)
        },
        "model names": {result.model for result in results},
        "loads": {result.main_run.name for result in results if not result.is_sweep},
    }
    names = [name for name, values in aspects.items() if len(values) > 1]
    return f"These results have different {', and different '.join(names)}." if names else ""


def _goodput(result: Result) -> str:
    if not result.goodput:
        return "-" if result.goodput is None else "0"
    bound = "" if result.goodput_is_settled else "at least "
    return f"{'possibly ' if result.fell_behind else bound}{result.goodput:.3g}"


def _goodput_warnings(result: Result) -> list[str]:
    warnings = []
    if result.fell_behind:
        warnings.append(
            "At the goodput, requests completed much more slowly than they arrived, so a longer "
            "test may find a lower goodput. Raise --requests."
        )
    missed = [run for run in result.runs if result.met_at.get(run.rate or 0) is False]
    if result.goodput and missed:
        failures, *latencies = result.objective.checks(min(missed, key=lambda run: run.rate or 0))
        if not failures.met and all(check.met for check in latencies):
            warnings.append("The next rate missed the SLO because of failed requests, not latency.")
    return warnings


_KEY_METRICS = ("TTFT p90", "ITL p99", "tokens/s", "prefix hits", "failed")


def _key_metrics(metrics: RunMetrics) -> tuple[str, ...]:
    return (
        format_seconds(metrics.ttft_s.p90),
        format_seconds(metrics.token_gap_s.p99),
        f"{metrics.output_tokens_per_s:,.0f}",
        "-" if metrics.prefix_hit_rate is None else f"{metrics.prefix_hit_rate:.1%}",
        str(metrics.failed),
    )


def _sweep_table(result: Result) -> Table:
    outcomes = {True: "met", False: "missed", None: "interrupted"}
    met_at = result.met_at
    rows = [
        (f"{run.rate:.3g}", *_key_metrics(metrics_of(run)), outcomes[met_at.get(run.rate or 0)])
        for run in sorted(result.runs, key=lambda run: run.rate or 0)
    ]
    return Table(("Requests/s", *_KEY_METRICS, "SLO"), rows)


def _totals(metrics: RunMetrics) -> list[tuple[str, str]]:
    kinds = ", ".join(f"{count} {kind}" for kind, count in metrics.failures.items())
    hit_rate = metrics.prefix_hit_rate
    rows = [
        ("Requests", f"{metrics.requests:,} in {format_seconds(metrics.duration_s)}"),
        ("Failed", kinds or "0"),
        ("Tokens", f"{metrics.prompt_tokens:,} in, {metrics.output_tokens:,} out"),
        ("Request throughput", f"{metrics.requests_per_s:,.2f} requests/s"),
        ("Output throughput", f"{metrics.output_tokens_per_s:,.0f} tokens/s"),
        ("Prefix hit rate", "not reported" if hit_rate is None else f"{hit_rate:.1%}"),
    ]
    if (cost := metrics.cost_per_million_tokens) is not None:
        output_cost = metrics.cost_per_million_output_tokens or 0
        rows.append(("Cost per million tokens", format_cost(cost)))
        rows.append(("Cost per million output tokens", format_cost(output_cost)))
    return rows


def _check_row(check: SloCheck) -> tuple[str, ...]:
    values = (
        format_seconds(value)
        if check.unit == "s" or value is None
        else f"{round(value, 2):g} {check.unit}".strip()
        for value in (check.measured, check.limit)
    )
    return (check.label, *values, "met" if check.met else "missed")
