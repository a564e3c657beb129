"""Latency, fairness and role changes over time, in the simulated cluster."""

import itertools
import random

import numpy as np
import pytest

from phasesplit.core.step_cost import StepCostModel, StepWork
from phasesplit_app.simulation.cluster import SimulatedCluster
from phasesplit_app.simulation.machines import COST_MODEL, LLAMA_70B, pools
from router.scheduling.cluster_state import Slo

SLO = Slo(ttft_s=2, itl_s=0.1)
SMALL = LLAMA_70B._replace(kv_tokens=200_000)
CRAMPED = LLAMA_70B._replace(kv_tokens=6000)


def arrivals(rate, seconds, prompt_tokens, output_tokens, start_s=0, tenant=b""):
    rng, time_s = random.Random(f"{start_s} {tenant}"), start_s
    while (time_s := time_s + rng.expovariate(rate)) < start_s + seconds:
        yield time_s, [0] * prompt_tokens, output_tokens, tenant


def run(machines, *loads, policy="adaptive"):
    cluster = SimulatedCluster(machines, policy, SLO, prefix_cache=False)
    cluster.run(sorted(itertools.chain(*loads), key=lambda arrival: arrival[0]))
    return cluster


def itl_p99_s(cluster):
    return np.percentile(np.concatenate([np.diff(r.token_times_s) for r in cluster.timelines]), 99)


def test_the_step_cost_model_is_learned_from_steps_of_mixed_work():
    true, rng = COST_MODEL, random.Random(0)
    cost_model = StepCostModel(
        *(
            coefficient_s * factor
            for coefficient_s, factor in zip(true[:5], (2, 0.4, 3, 0.5, 2), strict=True)
        )
    )
    errors = []
    for _ in range(2000):
        tokens, num_decodes = rng.choice([0, 300, 2000]), rng.randrange(100)
        work = StepWork(1, tokens, tokens * rng.randrange(8000), num_decodes, num_decodes * 1000)
        errors.append(np.dot(cost_model[:5], work) / np.dot(true[:5], work) - 1)
        cost_model = cost_model.updated(work, np.dot(true[:5], work))
    assert np.abs(errors[:20]).mean() > 0.2
    assert np.abs(errors[-100:]).mean() < 0.05


def test_decode_workers_absorb_a_burst_of_prompts_within_the_itl_slo():
    def loads():
        return arrivals(2, 30, 200, 200), arrivals(12, 5, 4000, 5, start_s=10)

    adaptive, splitwise, static = (
        run(pools(1, 1, machine=SMALL), *loads(), policy=policy)
        for policy in ("adaptive", "splitwise", "static")
    )
    slowest_s = [max(timeline.ttft_s for timeline in each.timelines) for each in (adaptive, static)]
    assert slowest_s[0] < 0.8 * slowest_s[1]
    assert itl_p99_s(adaptive) <= SLO.itl_s < itl_p99_s(splitwise)


def test_roles_follow_demand_there_and_back_without_flapping():
    prefill_heavy, decode_heavy = (arrivals(9, 60, 2500, 4), arrivals(6, 60, 50, 500, start_s=60))
    cluster = run(
        pools(2, 2, machine=SMALL), prefill_heavy, decode_heavy, arrivals(9, 60, 2500, 4, 150)
    )
    assert [count for count, _ in itertools.groupby(cluster.role_history)] == [2, 3, 2, 1, 2, 3]


def test_roles_stay_as_they_are_under_light_load():
    cluster = run(pools(2, 2, machine=SMALL), arrivals(1, 200, 2500, 4))
    assert set(cluster.role_history) == {2}


@pytest.mark.parametrize("machine", [SMALL, CRAMPED], ids=["in a worker", "in the router"])
def test_two_overloading_tenants_get_equal_tokens(machine):
    many_short = arrivals(60, 10, 400, 1, tenant=b"a")
    few_long = arrivals(5, 10, 2000, 1, tenant=b"b")
    cluster = SimulatedCluster(pools(0, 0, 1, machine), "adaptive", SLO, prefix_cache=False)
    cluster.workers["mixed-0"].scheduler.max_sequences = 1000
    cluster.dispatcher.cluster.workers["mixed-0"].max_sequences = 1000
    served = {b"a": 0, b"b": 0}
    for timeline in cluster.run(sorted([*many_short, *few_long])):
        if 2 < timeline.token_times_s[0] < 12:
            served[timeline.request.tenant] += len(timeline.request.prompt_ids)
    assert served[b"a"] == pytest.approx(served[b"b"], rel=0.15)


@pytest.mark.parametrize("machine", [SMALL, CRAMPED], ids=["in a worker", "in the router"])
def test_a_long_prompt_neither_blocks_short_ones_nor_starves(machine):
    busy = [(0, [0] * 1500, 1, b""), (0.001, [0] * 5000, 1, b"")]
    # The short prompts alone overload the worker, and they keep arriving.
    cluster = run(pools(0, 0, 1, machine), busy, arrivals(25, 60, 500, 1, start_s=0.002))
    _, long, *short = cluster.timelines
    assert short[0].token_times_s[0] < long.token_times_s[0] < 30


def test_splitwise_roles_do_not_flap_under_steady_overload():
    cluster = run(pools(2, 2, machine=SMALL), arrivals(14, 100, 2500, 150), policy="splitwise")
    assert cluster.dispatcher.rebalancer.role_changes <= 2
