"""Formats results as tables and sentences, for both the terminal and the HTML report."""

from collections.abc import Sequence
from typing import NamedTuple

from phasesplit_app.loadtest.metrics import LATENCY_NAMES, Percentiles, RunMetrics, metrics_of
from phasesplit_app.loadtest.result import Result, WorkloadSummary
from phasesplit_app.loadtest.slo import FAILURES_CHECK, RATE_CHECK, SloCheck


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def format_cost(dollars: float) -> str:
    return f"${dollars:,.{2 if dollars >= 0.1 else 4 if dollars >= 0.001 else 6}f}"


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
    if shape := workload.conversations:
        live = f"{shape.live:,} live at once" if shape.live else "started independently"
        rows.append(("Conversations", f"{live}, think time {shape.think_time_s:g} s"))
    if workload.live_history_tokens:
        rows.append(("Live histories", f"{workload.live_history_tokens:,} tokens, on average"))
    if workload.reusable_prefix_share:
        rows.append(("Cacheable prefixes", f"{workload.reusable_prefix_share:.1%} of tokens"))
    return Table(("Workload", workload.name), rows)


def result_tables(result: Result) -> list[Table]:
    run = result.main_run
    metrics = metrics_of(run, result.price_per_hour)
    tables = [_sweep_table(result)] if result.is_sweep else []
    spreads = [(label, getattr(metrics, name)) for name, label in LATENCY_NAMES.items()]
    if metrics.first_turn_ttft_s:
        spreads[1:1] = [
            ("  of first turns", metrics.first_turn_ttft_s),
            ("  of later turns", metrics.later_turn_ttft_s),
        ]
    spreads += [(f"  in {name[:-2]}", spread) for name, spread in metrics.stages.items()]
    rows = [(label, *map(format_seconds, vars(spread).values())) for label, spread in spreads]
    tables.append(Table((run.name, "p50", "p90", "p99"), rows))
    tables.append(Table(("Totals", ""), _totals(metrics, result.price_per_hour)))
    if result.objective:
        rows = [_check_row(check) for check in result.objective.checks(run)]
        tables.append(Table(("SLO", "measured", "limit", ""), rows))
    return tables


def comparison_table(results: Sequence[Result]) -> Table:
    has_prices = any(result.price_per_hour for result in results)
    shows_loads = not all(result.goodput for result in results)  # Or the load is the goodput.
    rows = []
    for result in results:
        metrics = metrics_of(result.main_run, result.price_per_hour)
        cost = metrics.cost_per_million_output_tokens
        rows.append(
            (
                result.label,
                "-" if result.goodput is None else f"{_goodput(result)} requests/s",
                *[result.main_run.name] * shows_loads,
                *_key_metrics(metrics),
                *["-" if cost is None else format_cost(cost)] * has_prices,
                _OUTCOMES[result.objective_met],
            )
        )
    load_name = ["load"] * shows_loads
    cost_name = ["cost per million\noutput tokens"] * has_prices
    return Table(("Server", "goodput", *load_name, *_KEY_METRICS, *cost_name, "SLO"), rows)


def all_warnings(result: Result) -> list[str]:
    warnings = result.notes + _goodput_warnings(result)
    warnings += result.objective.sample_warnings(result.main_run)
    for run in result.runs:
        prefix = f"At {run.name}: " if result.is_sweep else ""
        warnings += [prefix + warning for warning in metrics_of(run).warnings]
    return warnings


def _goodput(result: Result) -> str:
    if not result.goodput:
        return "0"
    bound = "" if result.goodput_is_settled else "at least "
    return f"{'possibly ' if result.fell_behind else bound}{result.goodput:.3g}"


def _goodput_warnings(result: Result) -> list[str]:
    warnings = []
    if result.fell_behind:
        warnings.append(
            "At the goodput, requests completed much more slowly than they arrived, so a longer "
            "test may find a lower goodput. Raise --requests."
        )
    limits = [check.name for check in result.limiting_checks] if result.goodput else []
    for rate in result.met_at:
        if len({result.objective.met_by(run) for run in result.runs_at(rate)}) > 1:
            warnings.append(f"The runs at {rate:.3g} requests/s disagreed about the SLO.")
    if limits == [FAILURES_CHECK]:
        warnings.append("The next rate missed the SLO because of failed requests, not latency.")
    if limits == [RATE_CHECK]:
        warnings.append(
            "The conversations could not send the next rate, so the server's goodput may be higher."
        )
    return warnings


_KEY_METRICS = ("TTFT\np90", "ITL\np99", "TPOT\np50", "output\ntokens/s", "prefix\nhits", "failed")
_OUTCOMES = {True: "met", False: "missed", None: "-"}


def _key_metrics(metrics: RunMetrics) -> tuple[str, ...]:
    return (
        format_seconds(metrics.ttft_s.p90),
        format_seconds(metrics.token_gap_s.p99),
        format_seconds(metrics.tpot_s.p50),
        f"{metrics.output_tokens_per_s:,.0f}",
        "-" if metrics.prefix_hit_rate is None else f"{metrics.prefix_hit_rate:.1%}",
        str(metrics.failed),
    )


def _sweep_table(result: Result) -> Table:
    """One row for each run, so a rate that was repeated has several."""
    rows = []
    for run in sorted(result.runs, key=lambda run: run.rate or 0):
        outcome = "interrupted" if run.interrupted else _OUTCOMES[result.objective.met_by(run)]
        rows.append((f"{run.rate:.3g}", *_key_metrics(metrics_of(run)), outcome))
    return Table(("Requests/s", *_KEY_METRICS, "SLO"), rows)


def _totals(metrics: RunMetrics, price_per_hour: float | None) -> list[tuple[str, str]]:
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
    if round(tokens_per_chunk := metrics.tokens_per_chunk or 1, 1) > 1:
        rows.append(("Tokens per chunk", f"{tokens_per_chunk:.1f}"))
    if (cost := metrics.cost_per_million_tokens) is not None:
        output_cost = metrics.cost_per_million_output_tokens or 0
        rows.append(("Price", f"{format_cost(price_per_hour or 0)} per hour"))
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
