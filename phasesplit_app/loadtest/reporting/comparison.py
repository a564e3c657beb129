"""Compares the results of several load tests: a verdict, and whether the comparison is fair."""

from collections.abc import Sequence

from phasesplit_app.loadtest.goodput import SWEEP_PRECISION
from phasesplit_app.loadtest.metrics import metrics_of
from phasesplit_app.loadtest.reporting.summary import format_cost, format_seconds, verdict
from phasesplit_app.loadtest.result import Result

_MODEL_NAMES = "model names"
"""Servers often name one model differently, so this difference alone prevents no verdict."""


def overall_verdict(results: Sequence[Result]) -> list[str]:
    """Say which server did best, and by how much. The first line is the main finding."""
    if len(results) == 1:
        return [verdict(results[0])]
    if set(_differences(results)) - {_MODEL_NAMES}:
        return ["No verdict: these tests were not run alike."]
    if interrupted := [each for each in results if any(run.interrupted for run in each.runs)]:
        return [f"No verdict: the test of {_labels(interrupted)} was interrupted."]
    lines = _by_goodput(results) if results[0].is_sweep else _at_one_load(results)
    return lines + _by_cost(results) or ["No verdict: too few requests completed."]


def fairness_warning(results: Sequence[Result]) -> str:
    """Name what differs between the results and makes comparing them unfair, or return ""."""
    names = _differences(results)
    return f"These results have different {', and different '.join(names)}." if names else ""


def _differences(results: Sequence[Result]) -> list[str]:
    aspects: dict[str, set[object]] = {
        "workloads or seeds": {
            (each.requests, each.prompt_tokens, each.output_tokens, each.arrivals, each.seed)
            for each in (result.workload for result in results)
        },
        "conversations": {result.workload.conversations for result in results},
        "SLOs": {
            (each.ttft_s, each.token_gap_s, bool(each.idle))
            for each in (result.objective for result in results)
        },
        _MODEL_NAMES: {result.model for result in results},
        "loads": {"sweep" if result.is_sweep else result.main_run.name for result in results},
    }
    return [name for name, values in aspects.items() if len(values) > 1]


def _by_goodput(results: Sequence[Result]) -> list[str]:
    best, *others = sorted(results, key=lambda result: -(result.goodput or 0))
    if not (highest := best.goodput):
        return ["No server met the SLO at any rate that was tried."]
    lines = []
    for other in others:
        if not (rate := other.goodput):
            line = f"{best.label} meets the SLO at {highest:.3g} requests/s, and {other.label} at"
            lines.append(f"{line} no rate that was tried.")
        elif highest <= rate * (1 + SWEEP_PRECISION):
            line = f"{best.label} and {other.label} have the same goodput, within the sweep's"
            lines.append(f"{line} {SWEEP_PRECISION:.0%}: {highest:.3g} and {rate:.3g} requests/s.")
        else:
            line = f"{best.label} has {highest / rate:.2f}x the goodput of {other.label}:"
            lines.append(f"{line} {highest:.3g} against {rate:.3g} requests/s.")
    measured = (result for result in results if result.goodput)
    if unsure := [each for each in measured if each.fell_behind or not each.goodput_is_settled]:
        lines.append(f"This is uncertain, because the goodput of {_labels(unsure)} is not settled.")
    return lines


def _at_one_load(results: Sequence[Result]) -> list[str]:
    lines = []
    if results[0].objective:
        met = [result for result in results if result.objective_met]
        who = "Every server" if len(met) == len(results) else f"Only {_labels(met)}"
        lines.append(f"{who if met else 'No server'} met the SLO.")
    metrics = [(result.label, metrics_of(result.main_run)) for result in results]
    ttfts_s = [(each.ttft_s.p90, label) for label, each in metrics if each.ttft_s.p90]
    tpots_s = [(each.tpot_s.p50, label) for label, each in metrics if each.tpot_s.p50]
    for name, values in (("TTFT at p90", ttfts_s), ("TPOT at p50", tpots_s)):
        if len(values) > 1:
            (best_s, best), (next_s, runner_up) = sorted(values)[:2]
            line = f"{best} has the lowest {name}: {format_seconds(best_s)},"
            lines.append(f"{line} against {format_seconds(next_s)} for {runner_up}.")
    if failed := [label for label, each in metrics if each.failed]:
        lines.append(f"Requests failed on {' and '.join(failed)}, and latencies leave those out.")
    return lines


def _by_cost(results: Sequence[Result]) -> list[str]:
    """Compare the costs of the servers that have a price and did not miss the SLO."""
    costs = []
    for result in results:
        cost = metrics_of(result.main_run, result.price_per_hour).cost_per_million_output_tokens
        if cost and result.objective_met is not False:
            costs.append((cost, result.label))
    if len(costs) < 2:
        return []
    (lowest, best), (cost, runner_up) = sorted(costs)[:2]
    line = f"{best} costs the least: {format_cost(lowest)} per million output tokens,"
    return [f"{line} against {format_cost(cost)} for {runner_up}."]


def _labels(results: Sequence[Result]) -> str:
    return " and ".join(result.label for result in results)
