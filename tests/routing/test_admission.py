"""Open-ended requests, unequal pools, and workers that come, go and differ."""

import pytest

from phasesplit.core.events import Ended, EndReason, Job
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.settings import Dtype
from router.scheduling import dispatcher
from router.scheduling.worker_state import Role
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.dispatching import COST_MODEL, Harness, route, token
from tests.support.models.checkpoints import random_prompt
from tests.support.stepping import advance

GREEDY = {"temperature": 0, "ignore_eos": True}


def submit_open_ended(harness, prompt_tokens, max_tokens):
    request = harness.request(prompt_tokens, max_tokens)
    request.is_open_ended = True
    harness.dispatcher.submit(request)
    return request


@pytest.mark.parametrize("policy", ["static", "splitwise", "adaptive"])
def test_open_ended_requests_are_split_and_spread_over_unequal_pools(policy):
    harness = Harness(policy=policy)
    for name, blocks in (
        ("prefill-0", 103),
        ("decode-0", 100),
        ("decode-1", 101),
        ("decode-2", 102),
    ):
        harness.join(name, blocks=blocks)
    limit_tokens = harness.dispatcher.peak_capacity_tokens
    routes = [route(submit_open_ended(harness, 20, limit_tokens - 20)) for _ in range(12)]
    assert {prefill for prefill, _ in routes} == {"prefill-0"}
    assert {decode for _, decode in routes} == {"decode-0", "decode-1", "decode-2"}


def test_an_open_ended_reply_moves_to_a_larger_worker_when_it_outgrows_its_own(tiny):
    prompt = random_prompt(20)
    with Cluster(tiny, 0, 0, 1, kv_cache_tokens=48) as cluster:
        cluster.add_worker("mixed-1", kv_cache_tokens=96)
        eventually(lambda: cluster.state_of("mixed-1").state == "ready")
        large, gate = cluster.dispatcher.cluster.workers["mixed-1"], cluster.gates["mixed-0"]
        large.draining = True
        gate.close()
        stream = cluster.client.stream(prompt, **GREEDY)
        eventually(lambda: gate.waiting)
        large.draining = False
        gate.open()
        list(stream)
    assert stream.reply.token_ids == tiny.greedy(prompt, 76)
    assert (stream.reply.route.decode_worker, stream.reply.route.recoveries) == ("mixed-1", 1)


@pytest.mark.parametrize("tokens_before", [0, 60], ids=["short", "already too long"])
def test_an_open_ended_reply_ends_with_length_if_its_worker_comes_back_smaller(
    tiny, monkeypatch, tokens_before
):
    monkeypatch.setattr(dispatcher, "OUTGROWN_TIMEOUT_S", 0)
    prompt = random_prompt(20)
    with Cluster(tiny, 0, 0, 1, kv_cache_tokens=1024) as cluster:
        gate, scheduler = cluster.gates["mixed-0"], cluster.workers["mixed-0"].engine.scheduler
        commit = scheduler.commit

        def commit_and_hold(step, *rest):
            if step[0].next_position >= tokens_before:
                gate.close()
            commit(step, *rest)

        scheduler.commit = commit_and_hold
        stream = cluster.client.stream(prompt, **GREEDY)
        (request,) = eventually(lambda: list(cluster.dispatcher.active.values()))
        eventually(lambda: len(request.tokens) > tokens_before)
        cluster.stop("mixed-0")
        gate.open()
        cluster.add_worker("mixed-0", kv_cache_tokens=64)
        list(stream)
    assert stream.reply.finish_reason == "length"
    # The last token needs no room for its own KV.
    assert stream.reply.token_ids == tiny.greedy(prompt, max(64 - 20, tokens_before) + 1)


def test_a_request_with_max_tokens_is_never_cut_short():
    harness = Harness("mixed-0", blocks=10)
    request = harness.submit(20, max_tokens=100)
    harness.report("mixed-0", token(0, 0, 9))
    harness.dispatcher.worker_left("mixed-0")
    harness.join("mixed-0", blocks=1)
    for harness.now_s in (1, 100):
        harness.dispatcher.tick()
    assert (request.finish_reason, request.error) == (None, None)


def test_a_worker_returns_to_its_pool_when_that_has_lost_its_last_worker():
    harness = Harness("prefill-0", "decode-0", "decode-1", policy="adaptive")
    harness.dispatcher.rebalancer.switch_role(harness.workers["decode-0"])
    harness.dispatcher.tick()
    assert harness.workers["decode-0"].role is Role.PREFILL
    harness.dispatcher.set_draining(harness.workers["decode-1"], True)
    harness.dispatcher.tick()
    assert route(harness.submit()) == ("prefill-0", "decode-0")


def test_the_odd_worker_is_refused_even_if_it_connects_first(tiny):
    with Cluster(tiny, 0, 0, 0) as cluster:
        cluster.add_worker("mixed-0", dtype=Dtype.BFLOAT16)
        eventually(lambda: cluster.state_of("mixed-0").state == "ready")
        for name in ("prefill-0", "decode-0"):
            cluster.add_worker(name)
        expected = {"mixed-0": "refused", "prefill-0": "ready", "decode-0": "ready"}
        eventually(lambda: {name: cluster.state_of(name).state for name in expected} == expected)
        assert "dtype is bfloat16, not float32" in cluster.state_of("mixed-0").detail
        assert cluster.client.generate([5], max_tokens=5, **GREEDY).token_ids == tiny.greedy([5], 5)


def test_more_decodes_than_the_token_budget_take_turns_and_leave_room_for_prefill():
    scheduler = Scheduler(1000, 32, 256)
    for attempt_id in range(40):
        sequence = scheduler.apply(Job(attempt_id, [5], [], SamplingParams(99), kv_source="peer"))
        scheduler.receive_kv(sequence, SampledToken(7), 0)
    for _ in range(3):
        assert {attempt for _ in range(2) for attempt, *_ in advance(scheduler)} == set(range(40))
    scheduler.apply(Job(40, [5] * 8, [], SamplingParams(99)))
    assert [advance(scheduler)[-1] for _ in range(2)] == [(40, 0, 4), (40, 4, 8)]


def test_a_sequence_that_fills_the_whole_pool_is_preempted():
    scheduler = Scheduler(1, 32, 4)
    scheduler.apply(Job(0, [5] * 16, [], SamplingParams(99)))
    advance(scheduler), advance(scheduler)
    assert scheduler.events[-1] == Ended(0, EndReason.PREEMPTED)


def test_a_router_gets_its_worker_back_when_the_one_that_took_it_stops(tiny):
    with Cluster(tiny, 0, 0, 1) as old:
        with Cluster(tiny, 0, 0, 0) as new:
            new.point("mixed-0", old.workers["mixed-0"].port)
            eventually(lambda: old.state_of("mixed-0").state == "refused")
            hellos, hello = [], old.workers["mixed-0"]._hello
            old.workers["mixed-0"]._hello = lambda: hellos.append(1) or hello()
            eventually(lambda: len(hellos) >= 3)
            assert (old.state_of("mixed-0").state, new.state_of("mixed-0").state) == (
                "refused",
                "ready",
            )
        eventually(lambda: old.state_of("mixed-0").state == "ready")


def test_channels_to_a_restarted_prefill_worker_do_not_pile_up(tiny, monkeypatch):
    monkeypatch.setattr("phasesplit.kv_transfer.pool._CLOSE_IDLE_AFTER_S", 1)
    with FixedSplit(tiny) as cluster:
        for _ in range(3):
            cluster.stop("prefill-0")
            cluster.add_worker("prefill-0")
            assert cluster.client.generate(random_prompt(20), max_tokens=3).route.kv_bytes
        idle = cluster.workers["decode-0"]._transport._pool._idle
        assert idle
        eventually(lambda: not idle)


def test_a_default_slo_follows_real_steps_after_a_slow_warm_up():
    harness = Harness(policy="adaptive", slo=(0, 0))
    harness.join("mixed-0", StepCostModel(*(100 * each for each in COST_MODEL[:5]), tail_factor=1))
    assert harness.dispatcher.cluster.slo == pytest.approx((3 * 103.4, 5 * 1.1))
    harness.workers["mixed-0"].cost_model = COST_MODEL
    harness.dispatcher.tick()
    # 3 times a prefill of 1,024 tokens, and 5 times one decode.
    assert harness.dispatcher.cluster.slo == pytest.approx((3 * 1.034, 5 * 0.011))
    assert harness.limits["mixed-0"].itl_s == pytest.approx(0.055)
