"""The verdict of `phasesplit report`, on results whose outcome is known by construction."""

from dataclasses import replace

import pytest

from phasesplit_app.loadtest.records import RequestRecord, Run
from phasesplit_app.loadtest.reporting.comparison import overall_verdict
from phasesplit_app.loadtest.reporting.summary import comparison_table
from phasesplit_app.loadtest.result import Result, describe
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.arrivals import OfferedLoad
from phasesplit_app.loadtest.workloads.workload import synthetic

WORKLOAD = describe(OfferedLoad(synthetic(10, 8, 2, 0), None, None, 1))


def run_at(rate, ttft_s):
    """Ten requests of two tokens each, which all end 10 / rate seconds after the start."""
    timing = {"first_token_s": ttft_s, "gaps_s": [ttft_s / 10], "ended_s": 10 / rate}
    return Run(rate, None, [RequestRecord(8, 2, 0, output_tokens=2, **timing)] * 10)


def result(label, runs, price_per_hour=None, is_sweep=False):
    return Result(label, "", "", "", WORKLOAD, SloSpec(1), price_per_hour, is_sweep, runs=runs)


def sweep(label, goodput, price_per_hour=None, missed_at=None):
    runs = [run_at(goodput, 0.5)] if goodput else []
    runs.append(run_at(missed_at or 1.09 * goodput or 0.125, 2))
    return result(label, runs, price_per_hour, is_sweep=True)


@pytest.mark.parametrize(
    ("goodputs", "finding"),
    [
        ((2, 3), "b has 1.50x the goodput of a: 3 against 2 requests/s."),
        (
            (2.18, 2),
            "a and b have the same goodput, within the sweep's 10%: 2.18 and 2 requests/s.",
        ),
        ((0, 2), "b meets the SLO at 2 requests/s, and a at no rate that was tried."),
        ((0, 0), "No server met the SLO at any rate that was tried."),
    ],
)
def test_sweeps_are_compared_by_goodput(goodputs, finding):
    assert overall_verdict(list(map(sweep, "ab", goodputs))) == [finding]


def test_a_goodput_that_is_only_a_bound_makes_the_verdict_uncertain():
    lines = overall_verdict([sweep("a", 2, missed_at=4), sweep("b", 3)])

    assert lines[1] == "This is uncertain, because the goodput of a is not settled."


def test_the_faster_server_need_not_be_the_cheaper():
    # At 2 requests/s, 20 output tokens take 5 s, which cost $0.005 at $3.60 per hour.
    results = [sweep("a", 2, price_per_hour=3.6), sweep("b", 4, price_per_hour=14.4)]

    faster, cheaper = overall_verdict(results)

    assert faster.startswith("b has 2.00x")
    assert cheaper == "a costs the least: $250.00 per million output tokens, against $500.00 for b."
    header, rows = comparison_table(results)
    cells = {" ".join(name.split()): cell for name, cell in zip(header, rows[0], strict=True)}
    assert cells["goodput"] == "2 requests/s"
    assert cells["cost per million output tokens"] == "$250.00"


def test_runs_at_one_load_are_compared_by_slo_and_latency():
    results = [result("a", [run_at(1, 2)], 1), result("b", [run_at(1, 0.5)], 9)]

    assert overall_verdict(results) == [
        "Only b met the SLO.",
        "b has the lowest TTFT at p90: 500 ms, against 2.00 s for a.",
        "b has the lowest TPOT at p50: 50.0 ms, against 200 ms for a.",
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"objective": SloSpec(9)},
        {"workload": replace(WORKLOAD, seed=1)},
        {"is_sweep": False},
        {"runs": [replace(run_at(3, 0.5), interrupted=True)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_tests_that_were_not_run_alike_get_no_verdict(change):
    (line,) = overall_verdict([sweep("a", 2), replace(sweep("b", 3), **change)])

    assert line.startswith("No verdict: ")


def test_a_server_that_failed_every_request_is_named():
    failed = Run(1, None, [RequestRecord(8, 2, 0, ended_s=1, failure="timeout")] * 10)
    results = [result("a", [run_at(1, 0.5)]), result("b", [failed])]

    lines = overall_verdict([replace(each, objective=SloSpec()) for each in results])

    assert lines == ["Requests failed on b, and latencies leave those out."]
