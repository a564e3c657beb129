"""The simulation's fast path for decodes, against the real scheduler taking every step."""

import random

import numpy as np
import pytest

from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit_app.simulation import cluster as simulation
from phasesplit_app.simulation.machines import LLAMA_70B, pools
from router.scheduling.cluster_state import Slo

CRAMPED = LLAMA_70B._replace(kv_tokens=1200)
WINDOWED = LLAMA_70B._replace(rules=CacheRules((0, 32), False, 2048))
RECURRENT = LLAMA_70B._replace(rules=CacheRules((0,), True, 2048))


def simulate(fast, sizes, machine, policy="static", itl_s=0.05, cache=False):
    rng = random.Random(0)
    arrivals = [
        (index * 0.11, rng.choices(range(99), k=rng.randint(1, 300)), rng.randint(1, 200), b"")
        for index in range(40)
    ]
    machines = pools(*sizes, machine)
    cluster = simulation.SimulatedCluster(machines, policy, Slo(1, itl_s), 0, cache, fast)
    timelines = cluster.run(arrivals)
    assert [len(each.token_times_s) for each in timelines] == [each[2] for each in arrivals]
    assert all(np.all(np.diff(each.token_times_s) >= 0) for each in timelines)
    assert not any(worker.scheduler.pool.used_blocks for worker in cluster.workers.values())
    assert not any(cluster.dispatcher.running_shares.tokens.values())
    return cluster


def token_times_s(cluster):
    return np.concatenate([each.token_times_s for each in cluster.timelines])


@pytest.mark.parametrize(
    ("sizes", "machine", "cache"),
    [
        ((1, 1, 0), LLAMA_70B, False),
        ((0, 0, 1), LLAMA_70B, True),
        ((1, 1, 0), WINDOWED, True),
        ((1, 1, 0), RECURRENT, False),
        ((1, 1, 0), RECURRENT, True),
    ],
)
def test_every_token_comes_at_the_same_time(sizes, machine, cache):
    exact, fast = (simulate(each, sizes, machine, cache=cache) for each in (False, True))
    assert token_times_s(fast) == pytest.approx(token_times_s(exact), abs=1e-9)


def test_chunks_are_still_sized_to_the_itl_target():
    def long_gap_s(fast):
        cluster = simulate(fast, (0, 0, 1), LLAMA_70B, "adaptive")
        return np.percentile(
            np.concatenate([np.diff(t.token_times_s) for t in cluster.timelines]), 99
        )

    assert long_gap_s(True) == pytest.approx(long_gap_s(False), rel=0.03)


def test_a_full_pool_still_preempts():
    exact, fast = (simulate(each, (1, 1, 0), CRAMPED) for each in (False, True))
    assert fast.dispatcher.recoveries == pytest.approx(exact.dispatcher.recoveries, rel=0.3)
    assert fast.dispatcher.recoveries > 5
    assert fast.clock.now_s == pytest.approx(exact.clock.now_s, rel=0.05)


@pytest.mark.parametrize("cache", [False, True])
def test_a_stream_that_migrates_loses_no_time(cache):
    machine = LLAMA_70B._replace(max_sequences=12)  # So some streams begin on the prefill worker.
    cluster = simulate(True, (1, 1, 0), machine, "adaptive", 0.1, cache)
    moved = [each for each in cluster.timelines if each.request.route.reason == "migrated"]
    assert moved
    assert max(np.diff(each.token_times_s).max() for each in moved) < 5 * 0.035
