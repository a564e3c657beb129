"""The autoscaler, driving the real dispatcher in simulated time."""

import itertools
import logging
import math
import random
from dataclasses import replace

import pytest

from phasesplit.core.step_cost import StepCostModel
from phasesplit_app.simulation.autoscaling import AutoscaledCluster, StartUp
from phasesplit_app.simulation.cluster import Machine
from router.scheduling.autoscaling.decision import Demand, Limits, decide
from router.scheduling.autoscaling.traffic import TrafficMeter
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.policies import PolicyName
from router.scheduling.request import RequestState, plain_token
from router.scheduling.worker_state import Role
from tests.support.dispatching import Harness

# Slow steps, so that an hour has few of them.
COST_MODEL = StepCostModel(0.5, 0.01, 1e-9, 0.25, 1e-9, tail_factor=1.1)
MACHINE = Machine(COST_MODEL.predicted_s, COST_MODEL, 100_000, 400, link_token_s=1e-6)
SLO = Slo(ttft_s=40, itl_s=2.75)
PREFILL_TOKENS_PER_S = 400 / (0.5 + 400 * 0.01)
DECODE_TOKENS_PER_S = 8 / (0.5 + 8 * 0.25)
"""With 8 streams, a step takes 2.5 s, and the slowest take the ITL target."""
STATIC, ADAPTIVE = PolicyName.STATIC, PolicyName.ADAPTIVE


def sizes(prefill, decode, mixed=0):
    return dict(zip(Role, (prefill, decode, mixed), strict=True))


LIMITS = Limits(sizes(1, 1), {Role.PREFILL: 10, Role.DECODE: 10})


def steady(began_s, ended_s, prefill, decode, prompt_tokens=400):
    """Arrivals that keep this many workers fully busy. Their gaps vary by up to a half."""
    rate, rng, time_s = prefill * PREFILL_TOKENS_PER_S / prompt_tokens, random.Random(0), began_s
    reply_tokens = round(decode * DECODE_TOKENS_PER_S / rate)
    while (time_s := time_s + rng.uniform(0.5, 1.5) / rate) < ended_s:
        yield time_s, [0] * prompt_tokens, reply_tokens, b""


def simulate(arrivals, until_s, policy, machine=MACHINE, limits=LIMITS, **start_up):
    cluster = AutoscaledCluster(machine, limits, policy, SLO, StartUp(**start_up))
    timelines = cluster.run(arrivals, until_s)
    assert all(each.request.finish_reason == "length" for each in timelines)
    assert all(len(each.token_times_s) == each.request.sampling.max_tokens for each in timelines)
    return cluster, timelines


def totals(cluster, since_s=0):
    return [sum(size.values()) for time_s, size in cluster.size_history if time_s >= since_s]


def is_in_time(timelines, since_s):
    return all(each.ttft_s <= SLO.ttft_s for each in timelines if each.arrived_s >= since_s)


@pytest.mark.parametrize(("policy", "decode"), [(STATIC, 1.95), (ADAPTIVE, 2.3)])
def test_a_steady_load_near_the_boundary_between_two_sizes_causes_no_swinging(policy, decode):
    """A load of 1.95 on 3 workers is about 2 streams each, of the 8 that one can hold. Yet it
    would fill 2 of them, because longer steps keep each stream running for longer."""
    cluster, timelines = simulate(steady(0, 3000, 0.3, decode), 3000, policy)
    assert len(totals(cluster, since_s=1200)) <= 1
    assert 3 <= totals(cluster)[-1] <= 4
    assert is_in_time(timelines, since_s=2000)


@pytest.mark.parametrize(
    ("policy", "decode", "limit"),
    [
        # A link carries a prompt's KV in 8 s, and one arrives every 7.5 s. No step shows that.
        (STATIC, 0.7, {"link_token_s": 0.02, "max_sequences": 2}),
        # A KV pool holds one request, so steps are as short as they can be.
        (ADAPTIVE, 0.9, {"kv_tokens": 600}),
    ],
)
def test_a_queue_that_grows_while_steps_look_fast_grows_the_pool(policy, decode, limit):
    machine, arrivals = MACHINE._replace(**limit), steady(0, 1500, 0.6, decode)
    limited, timelines = simulate(arrivals, 1500, policy, machine, duration_s=360)
    assert not is_in_time(timelines, since_s=0)
    assert totals(limited)[-1] > 2
    assert is_in_time(timelines, since_s=1200)
    unlimited, _ = simulate(steady(0, 600, 0.6, decode), 600, policy)
    assert totals(unlimited) == [2]


def test_with_no_traffic_it_shrinks_and_logs_each_decision(caplog):
    caplog.set_level(logging.INFO, "router.scheduling.autoscaling")
    cluster, _ = simulate(steady(0, 300, 2, 1), 1500, ADAPTIVE)
    assert max(totals(cluster)) >= 4
    assert cluster.sizes == sizes(1, 1)
    assert len(cluster.cluster.dispatcher.cluster.workers) == 2
    lines = [each.message for each in caplog.records if each.message.startswith("Autoscaling")]
    assert len(lines) == len(cluster.size_history) - 1
    assert all("workers busy" in line for line in lines)


def test_it_shrinks_although_a_worker_cannot_start():
    arrivals = itertools.chain(steady(0, 200, 2, 1), steady(200, 1500, 0.2, 0.2))
    cluster, _ = simulate(arrivals, 1500, STATIC, duration_s=math.inf)
    assert 4 <= max(totals(cluster)) <= 6
    assert cluster.sizes == sizes(1, 1)


def test_it_shrinks_during_a_prompt_that_no_number_of_workers_would_speed_up():
    huge = [(400.0, [0] * 95_000, 2, b"")]
    cluster, timelines = simulate(itertools.chain(steady(0, 400, 3, 1), huge), 1400, ADAPTIVE)
    assert timelines[-1].ttft_s > 1000
    assert max(totals(cluster)) <= 7
    assert totals(cluster)[-1] <= 3 < max(totals(cluster))


@pytest.mark.parametrize(
    ("policy", "slow_for_s"), [(STATIC, 90), (ADAPTIVE, 90), (ADAPTIVE, 100), (ADAPTIVE, 120)]
)
def test_workers_that_start_late_and_slowly_cause_no_overshoot(policy, slow_for_s):
    arrivals = itertools.chain(steady(0, 500, 0.6, 0.4), steady(500, 1500, 3, 2))
    cluster, _ = simulate(arrivals, 1500, policy, duration_s=300, slow_for_s=slow_for_s, slowdown=4)
    # 5 fully busy workers, the spare one for the TTFT, and rounding up in each pool.
    assert 6 <= max(totals(cluster)) <= 8


@pytest.mark.parametrize("policy", list(PolicyName))
def test_shrinking_under_load_fails_no_request_and_makes_none_late(policy):
    arrivals = itertools.chain(steady(0, 500, 1.5, 2.5), steady(500, 1800, 0.3, 0.9))
    cluster, timelines = simulate(arrivals, 1800, policy)
    assert totals(cluster)[-1] <= max(totals(cluster)) - 2
    pairs = itertools.pairwise(cluster.size_history)
    shrunk_s = next(now_s for (_, a), (now_s, b) in pairs if sum(b.values()) < sum(a.values()))
    assert is_in_time(timelines, since_s=shrunk_s)


def test_role_changes_follow_a_shift_between_the_phases_without_new_workers():
    arrivals = itertools.chain(steady(0, 1200, 3, 0.8), steady(1200, 2200, 0.8, 3))
    cluster, timelines = simulate(arrivals, 2200, ADAPTIVE)
    before = [size for time_s, size in cluster.size_history if time_s < 1200][-1]
    assert max(totals(cluster, since_s=1200), default=0) <= sum(before.values())
    assert cluster.cluster.dispatcher.rebalancer.role_changes
    assert is_in_time(timelines, since_s=1200)


def load(prefill, decode):
    return {Role.PREFILL: prefill, Role.DECODE: decode}


@pytest.mark.parametrize(
    ("limits", "shares_workers", "expected"),
    [
        (LIMITS, False, sizes(5, 3)),
        (LIMITS, True, sizes(5, 2)),
        (Limits(sizes(1, 1), {Role.PREFILL: 2, Role.DECODE: 2}), True, sizes(2, 2)),
        (Limits(sizes(1, 1), {Role.DECODE: 10}), False, sizes(1, 3)),
        (Limits(sizes(1, 1), {Role.DECODE: 10}), True, sizes(1, 6)),
        (Limits(sizes(1, 1), LIMITS.max_sizes, sizes(2, 1), max_ranks=7), True, sizes(3, 1)),
    ],
)
def test_growth_keeps_to_the_limits(limits, shares_workers, expected):
    demand = Demand(load(4, 2), [load(4, 2)])  # At 88% busy: 4.5 and 2.3 workers.
    assert decide(demand, sizes(1, 1), limits, shares_workers).sizes == expected


def test_a_restarted_router_shrinks_only_once_it_has_seen_enough_and_only_to_the_minimum():
    idle, limits = load(0, 0), Limits(sizes(2, 1), LIMITS.max_sizes)
    assert decide(Demand(idle, [idle] * 3), sizes(4, 4), limits, True) is None
    assert decide(Demand(idle, [idle] * 4), sizes(4, 4), limits, True).sizes == sizes(2, 1)


@pytest.mark.parametrize(("history", "total"), [([2, 3, 4, 5], 8), ([1, 1, 3, 5], 6)])
def test_a_steady_rise_is_extrapolated_over_a_workers_start_but_a_jump_is_not(history, total):
    demand = Demand(load(5, 0), [load(each, 0) for each in history], start_windows=1.5)
    assert sum(decide(demand, sizes(1, 1), LIMITS, True).sizes.values()) == total


@pytest.fixture
def meter():
    cluster = ClusterState(True, SLO)
    cluster.slo = SLO
    return TrafficMeter(cluster, 0)


def test_refusals_count_only_while_the_queue_is_late_and_ended_requests_are_let_go(meter):
    request = Harness().request(10, 10)
    request.enter(RequestState.QUEUED, 0)
    meter.record_arrival(request)
    meter.record_refusal()
    assert meter.sample(30, COST_MODEL).refusals == 0
    meter.record_refusal()
    request.enter(RequestState.INACTIVE, 31)
    assert meter.sample(31, COST_MODEL).refusals == 1
    assert not meter._requests


@pytest.mark.parametrize("length", [4, 25])
def test_a_late_reply_is_offered_at_the_mean_length_and_corrected_as_it_runs(meter, length):
    request = Harness().request(10, 100)
    meter.mean_reply_tokens = 10
    request.enter(RequestState.QUEUED, 0)
    meter.record_arrival(request)
    assert meter.sample(1, COST_MODEL).offered_tokens == 0
    assert meter.sample(30, COST_MODEL).offered_tokens == 10
    meter.mean_reply_tokens = 12
    assert meter.sample(31, COST_MODEL).offered_tokens == 0
    request.enter(RequestState.DECODING, 31)
    request.tokens += [plain_token(0)] * length
    assert meter.sample(32, COST_MODEL).offered_tokens == max(0, length - 10)
    request.enter(RequestState.INACTIVE, 33)
    assert meter.sample(33, COST_MODEL).offered_tokens == min(0, length - 10)


@pytest.mark.parametrize("resumed_ids", [[], [0] * 20])
def test_a_new_or_resumed_reply_counts_as_started_once(meter, resumed_ids):
    request = replace(Harness().request(10, 100), resumed_ids=resumed_ids)
    request.enter(RequestState.DECODING, 0)
    meter.record_arrival(request)
    for now_s, (new_tokens, started) in enumerate([(0, 0), (3, 1), (3, 0)], start=1):
        request.tokens += [plain_token(0)] * new_tokens
        traffic = meter.sample(now_s, COST_MODEL)
        assert (traffic.generated_tokens, traffic.started_replies) == (new_tokens, started)


def test_a_shrink_gives_up_workers_that_cannot_start_before_any_that_serve():
    busy = dict(zip((Role.PREFILL, Role.DECODE), (2.0, 0.5), strict=True))
    demand = Demand(busy, [busy] * 4, missing={Role.PREFILL: 3})
    assert decide(demand, sizes(4, 3), LIMITS, True).sizes == sizes(1, 3)
