"""The load tester against a mock with known delays, over real HTTP and on a virtual clock."""

import asyncio
import contextlib
import json
import os
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from phasesplit import PhasesplitError
from phasesplit_app.loadtest.metrics import metrics_of
from phasesplit_app.loadtest.reporting.summary import all_warnings, verdict
from phasesplit_app.loadtest.result import Result, as_json, describe
from phasesplit_app.loadtest.session import LoadTest
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.targets.openai_target import OpenAiTarget
from phasesplit_app.loadtest.workloads.arrivals import Arrivals, OfferedLoad, Schedule
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.loadtest.workloads.workload import RequestSpec, Workload, synthetic
from tests.support.mock_openai import MockOpenAi
from tests.support.virtual_time import run_virtually

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def evenly(workload, rate, concurrency=None):
    items = [replace(item, arrival_s=index) for index, item in enumerate(workload.items)]
    workload = replace(workload, items=items)
    return OfferedLoad(workload, Schedule(workload, Arrivals.REPLAY), rate, concurrency)


def poisson(workload, rate):
    return OfferedLoad(workload, Schedule(workload, Arrivals.POISSON), rate, None)


def measure(mock, load, objective=None, sweep=False, idle=False, beside=None, timeout_s=600):
    objective = objective or SloSpec()
    result = Result("mock", "", "", "", describe(load), objective, 3.6, sweep)

    async def test():
        async with mock:
            target = OpenAiTarget(mock.url)
            session = LoadTest(target, load, result, timeout_s, lambda *_: contextlib.nullcontext())
            try:
                await session.connect()
                if idle:
                    await session.measure_idle()
                await asyncio.gather(
                    session.sweep() if sweep else session.run_at(load.rate),
                    beside() if beside else asyncio.sleep(0),
                )
            finally:
                await target.close()

    run_virtually(test())
    return result


def test_metrics_match_the_mocks_known_delays():
    mock = MockOpenAi(ttft_s=0.2, gap_s=0.05, stall=(7, 0.4))
    result = measure(mock, evenly(synthetic(10, 100, 21, 0), rate=2))

    saved = json.loads(as_json(result))
    assert saved["format_version"] == 1
    assert (saved["requests"], saved["failed"]) == (10, 0)
    assert (saved["prompt_tokens"], saved["output_tokens"]) == (1000, 210)
    assert saved["ttft_s"] == approx({"p50": 0.2, "p90": 0.2, "p99": 0.2})
    # One ITL in twenty is the stall, which TPOT's mean over each request would hide.
    assert saved["token_gap_s"] == approx({"p50": 0.05, "p90": 0.05, "p99": 0.45})
    assert saved["tpot_s"]["p99"] == approx(1.4 / 20)
    assert saved["e2e_s"]["p50"] == approx(1.6)
    assert saved["duration_s"] == approx(4.5 + 1.6)
    assert saved["output_tokens_per_s"] == approx(210 / 6.1)
    assert saved["cost_per_million_tokens"] == approx(0.001 * 6.1 / 1210 * 1e6)
    assert saved["warnings"] == []
    assert len(saved["runs"][0]["records"]) == 10


def test_a_chunk_with_only_a_role_is_not_the_first_token():
    workload = Workload("chat", [RequestSpec(9, 5, prompt=QUESTION)] * 3)

    metrics = metrics_of(measure(MockOpenAi(ttft_s=0.7), evenly(workload, 1)).main_run)

    assert metrics.ttft_s.p50 == approx(0.7)
    assert metrics.token_gap_s.p99 == approx(0.05)


@pytest.mark.parametrize(
    "server",
    [{}, {"has_completions": False}, {"gives_usage": False}, {"tokens_per_chunk": 2}],
    ids=str,
)
def test_an_opening_chunk_with_no_text_and_no_role_is_not_the_first_token(server):
    mock = MockOpenAi(ttft_s=0.3, gap_s=0.01, opens_blank=True, **server)

    metrics = metrics_of(measure(mock, evenly(synthetic(3, 10, 9, 0), 1)).main_run)

    assert metrics.ttft_s.p50 == approx(0.3)
    assert metrics.tpot_s.p50 == approx(0.01)
    assert metrics.output_tokens == 27


@pytest.mark.parametrize("opens_blank", [False, True])
@pytest.mark.parametrize("blank_tokens", [(0,), (0, 1, 3), range(5)])
def test_a_token_with_no_text_is_still_a_token(opens_blank, blank_tokens):
    mock = MockOpenAi(ttft_s=0.3, opens_blank=opens_blank, blank_tokens=blank_tokens)

    (record,) = measure(mock, evenly(synthetic(1, 10, 5, 0), 1)).main_run.records

    assert record.ttft_s == approx(0.3)
    assert record.gaps_s == approx([0.05] * 4)


def test_with_several_tokens_in_a_chunk_itl_is_per_chunk_and_tpot_per_token():
    mock = MockOpenAi(gap_s=0.01, tokens_per_chunk=4)
    result = measure(mock, evenly(synthetic(3, 10, 21, 0), 1))

    metrics = metrics_of(result.main_run)
    assert vars(metrics.token_gap_s) == approx({"p50": 0.04, "p90": 0.04, "p99": 0.04})
    assert metrics.tpot_s.p50 == approx(0.01)
    assert metrics.tokens_per_chunk == approx(21 / 6)
    assert all_warnings(result) == []


def test_at_a_cap_on_streams_latency_counts_from_the_planned_time():
    mock = MockOpenAi(ttft_s=1)
    result = measure(mock, evenly(synthetic(4, 10, 1, 0), rate=10, concurrency=1))

    assert mock.max_open == 1
    assert [record.ttft_s for record in result.main_run.records] == approx([1, 1.9, 2.8, 3.7])
    assert "3 requests were sent late" in " ".join(all_warnings(result))


def test_generator_lag_counts_in_latency_and_gives_a_warning():
    async def stall():
        await asyncio.sleep(0.9)
        asyncio.get_running_loop().stall(0.6)

    result = measure(MockOpenAi(), evenly(synthetic(3, 10, 2, 0), rate=1), beside=stall)

    assert [record.ttft_s for record in result.main_run.records] == approx([0.2, 0.7, 0.2])
    assert "The load generator was a bottleneck" in " ".join(all_warnings(result))


def test_fixed_concurrency_keeps_that_many_open():
    mock = MockOpenAi(ttft_s=1)
    result = measure(mock, OfferedLoad(synthetic(12, 10, 1, 0), None, None, 4))

    assert mock.max_open == 4
    assert metrics_of(result.main_run).duration_s == approx(3)
    assert metrics_of(result.main_run).ttft_s.p99 == approx(1)
    assert all_warnings(result) == []


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("cut", "broken_stream"),
        ("quiet", "broken_stream"),
        ("error", "broken_stream"),
        (429, "overloaded"),
        (503, "unavailable"),
        (500, "server_error"),
        (400, "refused"),
    ],
)
def test_a_failed_request_misses_the_slo_and_is_left_out_of_latencies(fault, kind):
    load = evenly(synthetic(3, 10, 11, 0), rate=1)
    result = measure(MockOpenAi(faults={2: fault}), load, SloSpec(ttft_s=10))

    metrics = metrics_of(result.main_run)
    assert (metrics.requests, metrics.failures, metrics.output_tokens) == (3, {kind: 1}, 22)
    assert vars(metrics.e2e_s) == approx({"p50": 0.7, "p90": 0.7, "p99": 0.7})
    assert result.objective_met is False


def test_a_stream_that_hangs_times_out():
    result = measure(MockOpenAi(stall=(3, 100)), evenly(synthetic(2, 10, 5, 0), 1), timeout_s=2)

    assert metrics_of(result.main_run).failures == {"timeout": 2}


def test_requests_too_long_for_the_model_are_counted_and_not_truncated():
    mock = MockOpenAi(context_tokens=50)
    load = evenly(
        Workload("mixed", [RequestSpec(10, 2), RequestSpec(60, 2), RequestSpec(10, 2)]), rate=1
    )

    result = measure(mock, load, SloSpec(ttft_s=1), sweep=True)

    assert [len(prompt) for prompt in mock.prompts[1:]] == [10, 60, 10]
    assert metrics_of(result.main_run).failures == {"too_long": 1}
    assert "refuses some requests at any rate" in " ".join(all_warnings(result))


@pytest.mark.parametrize(("limit_s", "met"), [(0.21, True), (0.19, False)])
def test_ttft_and_itl_limits(limit_s, met):
    load = evenly(synthetic(3, 10, 5, 0), rate=1)

    for objective in (SloSpec(ttft_s=limit_s), SloSpec(token_gap_s=limit_s)):
        assert measure(MockOpenAi(ttft_s=0.2, gap_s=0.2), load, objective).objective_met is met


def test_buffered_replies_miss_an_itl_limit():
    load = evenly(synthetic(3, 10, 9, 0), rate=1)

    result = measure(MockOpenAi(buffers=True), load, SloSpec(token_gap_s=1))

    assert result.objective_met is False
    assert metrics_of(result.main_run).tpot_s.p50 is None
    assert "27 tokens came in 3 chunks" in " ".join(all_warnings(result))


def test_slowdowns_compare_each_request_with_an_idle_one_of_its_length():
    workload = Workload("lengths", [RequestSpec(tokens, 3) for tokens in range(100, 1100, 100)])

    def checks(rate):
        mock = MockOpenAi(ttft_s=0, prefill_s_per_token=0.001)
        result = measure(mock, evenly(workload, rate), idle=True)
        return {check.name: check for check in result.objective.checks(result.main_run)}

    alone, together = checks(rate=0.5), checks(rate=1e6)

    assert [check.measured for check in alone.values()] == approx([0] + [1] * 9, rel=1e-3)
    assert [check.limit for check in alone.values()] == [0, 2, 3, 6, *[1.25, 1.5, 5] * 2]
    # The n-th request's TTFT is 1 + 2 + ... + n units, and alone it would be n.
    median = together["Time to first token over idle, p50"]
    assert median.measured == approx(np.median([(n + 1) / 2 for n in range(1, 11)]), rel=1e-3)
    assert not median.met


@pytest.mark.parametrize("first_rate", [1, 30])
def test_a_sweep_finds_the_goodput_of_a_queue(first_rate):
    # With even arrivals at rate r, request n queues for n * (0.1 - 1/r). Of 51, p90 is n = 45.
    mock = MockOpenAi(ttft_s=0, prefill_s_per_token=0.001)
    exact = 1 / (0.1 - (0.5 - 0.1) / 45)

    load = evenly(synthetic(51, 100, 1, 0), first_rate)
    result = measure(mock, load, SloSpec(ttft_s=0.5), sweep=True)

    assert exact / 1.1 <= result.goodput <= exact
    assert result.main_run.rate == result.goodput
    assert result.objective_met


def test_one_stall_does_not_decide_a_short_sweep():
    def sweep(**stall):
        mock = MockOpenAi(ttft_s=0, prefill_s_per_token=0.001, gap_s=0.01, **stall)
        load = evenly(synthetic(24, 100, 2, 0), rate=4)
        return measure(mock, load, SloSpec(ttft_s=0.5), sweep=True)

    # The second run, at 8 requests/s, is requests 25 to 48. Four of them are 2 s late.
    steady, stalled = sweep(), sweep(delays_s=dict.fromkeys(range(30, 34), 2))

    # Request n waits n * (0.1 - 1/r), and p90 of 24 is n = 20.7.
    exact = 1 / (0.1 - (0.5 - 0.1) / 20.7)
    assert exact / 1.1 <= stalled.goodput == steady.goodput <= exact
    assert [stalled.objective.met_by(run) for run in stalled.runs_at(8)] == [False, True, True]
    assert "The runs at 8 requests/s disagreed" in " ".join(all_warnings(stalled))
    rates = [run.rate for run in steady.runs]
    assert [rate for rate in set(rates) if rates.count(rate) > 1] == [rates[-1]]
    assert rates[-1] == min(rate for rate in rates if rate > steady.goodput)


@pytest.mark.parametrize(
    ("requests", "output_tokens", "thin"),
    [(24, 11, ["TTFT", "ITL"]), (24, 22, ["TTFT"]), (50, 10, ["ITL"]), (50, 11, [])],
)
def test_a_percentile_with_under_five_samples_above_it_is_flagged(requests, output_tokens, thin):
    load = evenly(synthetic(requests, 10, output_tokens, 0), rate=100)
    result = measure(MockOpenAi(), load, SloSpec(ttft_s=1, token_gap_s=1))

    for warnings in (all_warnings(result), json.loads(as_json(result))["warnings"]):
        assert [each.split()[0] for each in warnings if "rests on only" in each] == thin


def test_a_sweep_says_when_it_cannot_find_the_limit():
    load = evenly(synthetic(5, 10, 2, 0), rate=1)

    too_few = measure(MockOpenAi(), load, SloSpec(ttft_s=1), sweep=True)
    assert re.match(r"Goodput: possibly 32 .* but only 13.3 requests/s completed", verdict(too_few))
    assert not json.loads(as_json(too_few))["goodput_is_settled"]
    del too_few.runs[2:]  # As Ctrl-C would have left it.
    assert "at least 2 " in verdict(too_few)
    hopeless = measure(MockOpenAi(), load, SloSpec(ttft_s=0.1), sweep=True)
    assert (hopeless.goodput, hopeless.objective_met) == (0, False)


def test_a_sweep_repeats_sizes_and_pattern_but_no_prompt():
    workload = preset_workload(Preset.CODING, 20, seed=1).scaled(0.05, 0.1)
    mocks = [MockOpenAi(), MockOpenAi(gap_s=0.01)]
    results = [measure(m, poisson(workload, 1), SloSpec(ttft_s=0.1), sweep=True) for m in mocks]

    runs = [
        (np.array(mock.arrivals_s[start : start + 20]), mock.bodies[start : start + 20])
        for mock in mocks
        for start in range(1, len(mock.bodies), 20)
    ]
    assert len(runs) == 8
    for (times_s, bodies), (other_times_s, other_bodies) in pairwise(runs):
        assert np.diff(times_s) / np.ptp(times_s) == approx(
            np.diff(other_times_s) / np.ptp(other_times_s), abs=1e-5
        )
        for one, other in zip(bodies, other_bodies, strict=True):
            assert (len(one["prompt"]), one["max_tokens"]) == (
                len(other["prompt"]),
                other["max_tokens"],
            )
    assert {metrics_of(run).prefix_hit_rate for result in results for run in result.runs} == {0}


def test_real_prompts_share_their_start_within_a_run_and_not_between_runs():
    mock = MockOpenAi()
    workload = Workload(
        "real", [RequestSpec(9, 2, prompt="One long shared start. " + end) for end in "ab"]
    )

    measure(mock, poisson(workload, 1), SloSpec(ttft_s=0.1), sweep=True)

    first, second, next_run = mock.prompts[1:4]
    assert first.endswith("One long shared start. a")
    assert os.path.commonprefix([first, second]) == first[:-1]
    assert "shared" not in os.path.commonprefix([first, next_run])


def test_a_shared_prefix_shows_in_the_hit_rate():
    result = measure(MockOpenAi(), evenly(synthetic(10, 100, 1, 64), rate=1))

    assert metrics_of(result.main_run).prefix_hit_rate == approx(9 * 64 / 1000)
    assert result.workload.reusable_prefix_share == approx(9 * 64 / 1000)


def test_token_ids_are_sent_where_the_server_takes_them():
    mock = MockOpenAi()
    measure(mock, evenly(synthetic(2, 37, 3, 0), rate=1))

    assert [len(prompt) for prompt in mock.prompts[1:]] == [37, 37]
    assert all(1000 <= token < 30_000 for token in mock.prompts[1])
    assert mock.bodies[1]["ignore_eos"]


@pytest.mark.parametrize("lack", ["takes_token_ids", "has_completions"])
def test_a_text_only_servers_own_token_counts_are_reported(lack):
    mock = MockOpenAi(tokens_per_word=2, **{lack: False})
    result = measure(mock, evenly(synthetic(2, 50, 3, 0), rate=1))

    counted = sum(2 * len(prompt.split()) for prompt in mock.prompts[1:])
    assert metrics_of(result.main_run).prompt_tokens == counted >= 200
    assert "sent as words" in result.notes[0]
    assert f"the server counted {counted}" in " ".join(all_warnings(result))


def test_missing_usage_gives_a_warning():
    result = measure(MockOpenAi(gives_usage=False), evenly(synthetic(2, 50, 3, 0), rate=1))

    assert metrics_of(result.main_run).output_tokens == 6
    assert metrics_of(result.main_run).prefix_hit_rate is None
    assert "no token counts for 2" in " ".join(all_warnings(result))


def test_a_refused_probe_reports_the_servers_reason():
    with pytest.raises(PhasesplitError, match=r"HTTP 401.*OPENAI_API_KEY"):
        measure(MockOpenAi(faults=dict.fromkeys(range(9), 401)), evenly(synthetic(2, 5, 3, 0), 1))
