"""The planner against arithmetic and queueing theory."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from phasesplit.core.step_cost import StepWork
from phasesplit_app.loadtest.goodput import first_where
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.arrivals import Arrivals, Schedule
from phasesplit_app.loadtest.workloads.workload import RequestSpec, Workload, synthetic
from phasesplit_app.planner import summary
from phasesplit_app.planner.certain_miss import CertainMiss
from phasesplit_app.planner.degrees import search_degrees
from phasesplit_app.planner.first_guess import trial_size
from phasesplit_app.planner.limits import Limit
from phasesplit_app.planner.plan import Plan
from phasesplit_app.planner.search import Candidate, Question, SearchResult
from phasesplit_app.planner.step_times import Sample, StepTimeModel
from phasesplit_app.planner.timings.profile_file import read_profile
from phasesplit_app.planner.trial import Layout, Scenario, with_splitwise_slo
from phasesplit_app.planner.trial_size import TrialSize, shortened
from phasesplit_app.simulation.cluster import SimulatedCluster
from router.scheduling import cluster_state
from router.scheduling.policies import PolicyName

# Prefill takes 0.2 ms per token. A decode step takes 10 ms, plus 0.1 ms per sequence.
CARD = read_profile(Path(__file__).parents[1] / "saved/profile-1.json").as_hardware()
STEADY = SloSpec(ttft_s=1, token_gap_s=0.03)  # A second token may wait for a step, and take one.


def scenario(requests=150, prompt=1000, output=8, hardware=(CARD, CARD), slo=STEADY, shared=0):
    workload = synthetic(requests, prompt, output, shared)
    return Scenario(
        workload, Schedule(workload, Arrivals.POISSON), slo, PolicyName.STATIC, hardware
    )


def search(case, simulate=Scenario.run, **question):
    return search_degrees(case, ([], []), lambda s: Question(**question).search(s, simulate))[1]


def test_step_times_recover_the_formula_behind_their_samples():
    def prefill_s(tokens, pairs):
        return 0.01 + 1e-4 * tokens + 1e-8 * pairs

    def decode_s(streams, pairs):
        return 0.01 + 1e-4 * streams + 1e-7 * pairs

    points = [(1, 50), (1, 5000), (64, 2048), (64, 500_000), (512, 131_072)]
    prompts = [Sample(*each, prefill_s(*each)) for each in points[2:]]
    streams = [Sample(*each, decode_s(*each)) for each in points[:4]]
    outliers = [prompts[0], prompts[0]._replace(seconds=9)]
    step_times = StepTimeModel(prompts + outliers, streams)
    for tokens, pairs in ((10, 50), (300, 1e6), (4000, 8e6)):
        assert step_times.step_s(StepWork(1, tokens, pairs, 0, 0)) == approx(
            prefill_s(tokens, pairs)
        )
        assert step_times.step_s(StepWork(1, 0, 0, tokens, pairs)) == approx(
            decode_s(tokens, pairs)
        )
    # The 10 ms for reading the weights count once.
    both_s = prefill_s(300, 1e6) + decode_s(20, 9000) - 0.01
    assert step_times.step_s(StepWork(1, 300, 1e6, 20, 9000)) == approx(both_s)
    assert step_times.prefill_s(250, 100) == approx(prefill_s(250, 250**2 / 2) + 2 * 0.01)


@pytest.mark.parametrize("use", [0.3, 0.7])
def test_one_worker_waits_as_an_m_d_1_queue(use):
    # Each step has room for exactly one prompt, and takes 0.2 s.
    times_s = Schedule(synthetic(4000, 1, 1, 0), Arrivals.POISSON).times_s(use / 0.2)
    machines = {"mixed-0": CARD.machine(1000, False)}
    cluster = SimulatedCluster(machines, PolicyName.STATIC, cluster_state.Slo(), prefix_cache=False)
    timelines = cluster.run((time_s, [0] * 1000, 1, b"") for time_s in times_s)
    mean_s = sum(timeline.ttft_s for timeline in timelines) / len(timelines)
    assert mean_s == approx(0.2 + 0.2 * use / (2 * (1 - use)), rel=0.08)


def test_senders_share_the_link_into_one_receiver():
    machine = replace(CARD, link_bytes_per_s=1e6).machine(1000, False)  # A prompt takes 1 s.
    machines = dict.fromkeys(["prefill-0", "prefill-1", "prefill-2", "decode-0"], machine)
    cluster = SimulatedCluster(machines, PolicyName.STATIC, cluster_state.Slo(), prefix_cache=False)
    timelines = cluster.run([(0, [0] * 1000, 2, b"")] * 3)
    assert [timeline.ttft_s for timeline in timelines] == approx([0.2] * 3, abs=0.04)
    assert sorted(timeline.token_times_s[1] for timeline in timelines) == approx(
        [1, 2, 3], abs=0.03
    )


@given(st.integers(-30, 30), st.integers(-30, 30))
def test_the_search_finds_any_boundary_in_few_probes(edge, guess):
    tried = []
    found = first_where(
        lambda number: tried.append(number) or number >= edge, range(-20, 21), guess
    )
    assert found == min(max(edge, -20), 21)
    assert len(set(tried)) == len(tried) <= 10
    assert all(-20 <= number <= 20 for number in tried)


def test_prefill_heavy_work_gets_prefill_machines_up_to_their_capacity():
    case = scenario(250, output=3)
    answer = search(case, machines=4)
    assert answer.best.layout == Layout(3, 1)
    # Three machines can do 15 prompts a second.
    assert 0.7 * 15 < answer.best.rate < 1.05 * 15
    assert case.run(answer.best.layout, answer.best.rate).met
    assert not answer.best.miss.met
    # An unchunked prefill stalls every decode for 0.2 s, so requests must rarely overlap.
    assert answer.unchunked.rate < answer.best.rate / 1.5
    assert not answer.is_link_the_limit
    limits = map(Plan(case, answer, None).limit, (answer.best, answer.unchunked))
    assert list(limits) == [Limit.PREFILL_COMPUTE, Limit.PREFILL_INTERFERENCE]
    assert Plan(case, answer, None).cost_per_million(answer.best) == approx(
        4 / (answer.best.rate * 3600 * 1003) * 1e6
    )


def test_decode_heavy_work_gets_decode_machines():
    cramped = replace(CARD, kv_tokens=200)
    case = scenario(40, 60, 30, (cramped, cramped), SloSpec(0.1, 0.03))
    answer = search(case, machines=4)
    assert answer.best.layout == Layout(1, 3)
    # It is the TTFT that misses, but only because prompts wait for room.
    assert Plan(case, answer, None).limit(answer.best) is Limit.KV_MEMORY


def test_the_cheapest_cluster_meets_the_rate_and_one_machine_fewer_does_not():
    case = scenario(200, output=3)
    best = search(case, rate=22).best
    assert best.layout.decode == 1
    assert best.layout.prefill in (5, 6)  # 22 a second keep 4.4 machines busy.
    assert case.run(best.layout, 22).met
    assert not case.run(best.layout._replace(prefill=best.layout.prefill - 1), 22).met


def test_a_budget_mixes_machine_types_and_is_never_exceeded():
    slow = StepTimeModel([Sample(1000, 0, 2)], [Sample(1, 0, 0.01), Sample(101, 0, 0.02)])
    cheap = replace(CARD, name="cheap", step_times=slow, price_per_hour=0.1)
    case = scenario(80, hardware=(replace(CARD, price_per_hour=0.3), cheap))
    answer = search(case, budget=0.7)
    assert answer.best.layout == Layout(2, 1)
    assert all(each.price_per_hour < 0.7001 for each in (*answer.splits, answer.unsplit))
    assert answer.unsplit.layout == Layout(mixed=2)  # The cheap ones need 2 s for a first token.


def test_a_slow_link_is_reported_and_splitting_then_does_not_help():
    slow = replace(CARD, link_bytes_per_s=1e6)
    case = scenario(60, hardware=(slow, slow), slo=SloSpec(1, 0.1))
    plan = Plan(case, search(case, machines=2), None)
    first, second, *_ = summary.verdict(plan)
    assert first.startswith("Splitting does not help")
    assert second.startswith("The link is the bottleneck")
    assert "--prefill 0 --decode 0 --mixed 2 --ttft 1 --token-gap 0.1" in plan.serve_command


def test_shared_prefixes_are_computed_once():
    trials = [scenario(60, shared=tokens).run(Layout(1, 1), 20) for tokens in (0, 960)]
    assert [trial.met for trial in trials] == [False, True]


def test_an_idle_machine_has_a_slowdown_of_one_and_a_slower_reference_lowers_it():
    half = StepTimeModel([Sample(1000, 0, 0.4)], [Sample(1, 0, 0.02), Sample(101, 0, 0.04)])
    for reference, expected in ((CARD, 1), (replace(CARD, step_times=half), 0.5)):
        case = scenario(40, 900)
        case = replace(case, slo=with_splitwise_slo(SloSpec(), case.workload, reference))
        medians = [c.measured for c in case.run(Layout(1, 1), 0.1).checks if c.name.endswith("p50")]
        assert medians == approx([expected] * 3, rel=0.06)


def test_400_machines_can_be_simulated_and_the_router_is_named_as_a_limit():
    case = scenario(1500, output=4)
    trial = case.run(Layout(380, 20), 1000)
    assert trial.met
    outcome = Candidate(Layout(380, 20), trial, None, 400)
    plan = Plan(case, SearchResult(outcome, outcome, outcome, [outcome], False), None)
    warnings = " ".join(plan.warnings())
    assert "A single router would need" in warnings
    assert "too briefly for queues to settle" in warnings


def test_a_sample_spans_the_trace_unless_that_would_break_up_prefixes():
    items = [RequestSpec(tokens, 1) for tokens in range(1, 11)]
    assert [each.prompt_tokens for each in Workload("", items).sampled(4).items] == [1, 3, 6, 8]
    shared = Workload("", [replace(each, prefix_blocks=(0,)) for each in items]).sampled(4)
    assert ([each.prompt_tokens for each in shared.items], shared.sampled_from) == (
        [1, 2, 3, 4],
        10,
    )
    assert Workload("", items).sampled(40).items == items


@pytest.mark.parametrize("slo", [SloSpec(ttft_s=1000), SloSpec(token_gap_s=0.05)])
def test_a_loose_slo_is_still_bound_by_capacity(slo):
    answer = search(scenario(200, output=3, slo=slo), machines=2)
    # One machine can do 5 prompts a second.
    assert answer.best.rate == approx(5, rel=0.15)
    assert answer.best.miss.limiting_check.name == "Growth of the queue"


def test_unchunked_prefill_is_recommended_where_it_does_best():
    # A step costs 0.1 s whatever its size, so chunks only lose.
    flat = StepTimeModel([Sample(100, 0, 0.1), Sample(4000, 0, 0.1)], [Sample(1, 0, 0.1)] * 2)
    kind = replace(CARD, step_times=flat, step_tokens=100)
    case = scenario(40, output=2, hardware=(kind, kind), slo=SloSpec(ttft_s=0.5))
    plan = Plan(case, search(case, machines=2), None)
    assert plan.answer.best.rate == plan.answer.unsplit.rate == 0
    assert plan.serve_command.endswith(
        "--mixed 2 --policy static --dtype bfloat16 --step-tokens 1256"
    )


def test_flags_that_the_pools_share_are_kept_and_the_others_named():
    other = replace(CARD, engine_flags=CARD.engine_flags | {"--threads": "4"})
    case = scenario(20, hardware=(CARD, other))
    split, missed = (Candidate(Layout(1, 1), case.run(Layout(1, 1), r), None, 2) for r in (1, 99))
    plan = Plan(case, SearchResult(split, missed, missed, [split], False), 1)
    assert plan.serve_command.endswith("--decode 1 --policy static --dtype bfloat16")
    assert "The profiles differ in --threads," in " ".join(plan.warnings())


def test_step_times_follow_the_mean_of_their_repeats_and_keep_their_spread():
    decodes = [Sample(1, 0, 0.01), Sample(2, 0, 0.01)]
    times = StepTimeModel([Sample(100, 0, each) for each in (0.1, 0.1, 0.1, 0.2, 9)], decodes)
    assert times.prefill_s(100, 100) == approx(0.125)
    assert times.spread == approx(math.log(2) / 2)


def test_a_cpu_worker_loses_time_to_the_router_and_a_gpu_worker_does_not():
    def median_s(hardware, name):
        trial = scenario(20, 100, 20, (hardware, hardware)).run(Layout(mixed=1), 0.1)
        return trial.latencies_s[name].p50

    # A step's report takes 0.73 ms and its token 0.1 ms. A request takes the router 3.6 ms.
    on_gpu_s = median_s(CARD, "tpot_s")
    for threads in (1, 4):
        on_cpu_s = median_s(replace(CARD, cpu_threads=threads), "tpot_s")
        assert on_cpu_s - on_gpu_s == approx(0.00083 / threads, rel=0.02)
    assert median_s(CARD, "ttft_s") == approx(
        CARD.step_times.prefill_s(100, 100) + 0.0036, rel=0.05
    )


def test_a_tight_ttft_target_does_not_shrink_an_idle_workers_chunks():
    # Reading the weights takes 30 ms, which is an eighth of the TTFT target and most of the ITL's.
    decodes = [Sample(1, 0, 0.03), Sample(101, 0, 0.04)]
    machine = replace(CARD, step_times=StepTimeModel([Sample(1000, 0, 0.08)], decodes))
    case = scenario(10, hardware=(machine, machine), slo=SloSpec(0.24, 0.045))
    assert case.run(Layout(1, 1), 0.1).latencies_s["ttft_s"].p50 == approx(0.08, rel=0.15)


@pytest.mark.parametrize("limits", [SloSpec(ttft_s=0.5), SloSpec(token_gap_s=0.0125), SloSpec()])
def test_stopping_a_trial_early_changes_no_verdict(limits, monkeypatch):
    case = scenario(120, 300, 12, slo=limits)
    if not limits:
        case = replace(case, slo=with_splitwise_slo(limits, case.workload, CARD))
    rates = (0.1, 3, 8, 13, 16, 30)
    early = [case.run(Layout(1, 1), rate) for rate in rates]
    monkeypatch.setattr(CertainMiss, "is_certain", lambda *_: False)
    whole = [case.run(Layout(1, 1), rate) for rate in rates]
    assert [each.met for each in early] == [each.met for each in whole]
    assert any(each.requests < 120 for each in early)
    assert all(each.requests == 120 for each in early if each.met)


@pytest.mark.parametrize("peak", [3, 17, 29, 38])
def test_the_search_finds_a_peak_anywhere(peak):
    case = scenario(40)
    met, missed = (case.run(Layout(1, 1), rate) for rate in (1, 99))

    def simulate(_, layout, rate):
        most = 100 * min(layout.prefill / peak, layout.decode / (40 - peak)) + layout.mixed
        return replace(met if rate <= most else missed, rate=rate)

    best = search(case, simulate, machines=40).best
    assert best.layout.prefill == approx(peak, abs=1)
    assert 100 / 1.03**2 < best.rate <= 100


def test_the_requests_grow_with_the_rate_and_the_latency():
    # At the ITL limit, 30 ms less a margin for noise, a reply of 400 tokens takes about 10 s.
    case = scenario(10, 100, 400)
    assert trial_size(case, 1) == TrialSize()
    size = trial_size(case, 35)
    assert (size.duration_s, size.machine_share) == (approx(110, rel=0.1), 1)
    assert size.requests(35, size.workload_requests) == int(35 * size.duration_s)
    large = trial_size(case, 1e4)
    assert large.machine_share < 0.01
    assert 1e4 * large.machine_share * large.duration_s < large.workload_requests <= 20_000


@pytest.mark.parametrize(
    ("pools", "part"),
    [([40], [10]), ([10, 30], [3, 9]), ([16, 24], [4, 6]), ([2, 38], [2, 38]), ([4, 8], [4, 8])],
)
def test_a_part_of_a_cluster_keeps_its_ratio_and_is_never_tiny(pools, part):
    assert TrialSize(machine_share=0.25).part_of(pools) == part


def test_a_part_of_a_cluster_has_the_capacity_of_the_whole():
    case = replace(scenario(250, output=2), size=TrialSize(machine_share=0.1))
    # 70 machines can prefill 350 prompts a second.
    light, heavy = (case.run(Layout(70, 30), rate) for rate in (280, 420))
    assert (light.met, heavy.met, light.machine_share) == (True, False, 0.1)
    assert light.mean_prefill_workers == approx(70)


def test_a_shorter_trial_has_some_of_a_longer_ones_requests_from_all_over_the_workload():
    workload = Workload("", [RequestSpec(tokens, 1) for tokens in range(1000)])
    few, more = ({i.prompt_tokens for i in shortened(workload, n, False).items} for n in (100, 300))
    assert few < more
    assert sum(few) / len(few) == approx(500, rel=0.02)
