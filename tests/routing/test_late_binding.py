"""Requests wait in the router until a worker is ready, and shared KV is counted and moved once."""

import json
import operator

import numpy as np
import pytest

from phasesplit.core.errors import Overloaded
from phasesplit.core.events import Accepted, KvReceived
from phasesplit.core.images import Tile
from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.step_cost import StepCostModel
from phasesplit_app.simulation.cluster import SimulatedCluster
from phasesplit_app.simulation.machines import COST_MODEL, LLAMA_70B, pools
from router.scheduling.cluster_state import Slo
from router.scheduling.policies import PolicyName
from router.scheduling.request import RequestState
from tests.support.cluster import Cluster, eventually
from tests.support.dispatching import Harness, route, token
from tests.support.models.checkpoints import random_prompt

SLO = Slo(ttft_s=2, itl_s=0.1)
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # Layers, keys and values, heads, head size, float32.
every_policy = pytest.mark.parametrize("policy", list(PolicyName))


def distinct(index, tokens):
    return [index + 1] * tokens


def peak_of(cluster, measure, until_s):
    """Return a list that will hold the highest value of `measure()`, sampled every 10 ms."""
    peak = [0]

    def sample():
        while cluster.clock.now_s < until_s:
            peak[0] = max(peak[0], measure())
            yield 0.01

    cluster.clock.run_process(sample())
    return peak


@every_policy
def test_sixteen_requests_on_a_cached_prefix_run_together_in_a_pool_that_holds_it_once(policy):
    prefix, machine = distinct(0, 30_000), LLAMA_70B._replace(kv_tokens=50_000)
    cluster = SimulatedCluster(pools(1, 1, machine=machine), policy, Slo(10, 1))
    burst = [(20, prefix + distinct(index, 40), 200, b"") for index in range(1, 17)]
    _, *timelines = cluster.run([(0, prefix, 2, b""), *burst])
    last_start_s = max(each.token_times_s[0] for each in timelines)
    assert last_start_s < min(each.token_times_s[-1] for each in timelines)
    assert cluster.dispatcher.recoveries == 0


@every_policy
def test_the_choices_of_a_prompt_are_prefilled_moved_and_held_once(tiny, policy):
    prompt = random_prompt(2000)
    body = {"model": str(tiny), "prompt": prompt, "max_tokens": 20, "ignore_eos": True, "seed": 5}
    with Cluster(tiny, 2, 2, policy=policy, kv_cache_tokens=8192) as cluster:
        prefilled, held_blocks = [], []
        for worker in cluster.workers.values():
            scheduler = worker.engine.scheduler

            def commit(step, *rest, scheduler=scheduler, commit=scheduler.commit):
                prefilled.extend(chunk.end - chunk.start for chunk in step if chunk.is_prefill)
                held_blocks.append(scheduler.pool.used_blocks)
                commit(step, *rest)

            scheduler.commit = commit
        choices = json.loads(cluster.http("/v1/completions", body | {"n": 64})[2])["choices"]
        assert cluster.dispatcher.kv_bytes == 2000 * TOKEN_BYTES
        # Each later choice computes the last block, to sample its own first token.
        assert sum(prefilled) == 2000 + 63 * 16
        assert max(held_blocks) <= blocks_for(2000) + 64 * blocks_for(20)
        alone = json.loads(cluster.http("/v1/completions", body | {"seed": 5 + 63})[2])["choices"]
    assert choices[63]["text"] == alone[0]["text"] != choices[0]["text"]


@every_policy
def test_a_worker_that_joins_after_a_burst_takes_its_part(policy):
    cluster = SimulatedCluster(pools(2, 1), policy, SLO, prefix_cache=False)
    dispatcher = cluster.dispatcher
    late = dispatcher.cluster.workers["prefill-1"]
    dispatcher.worker_left(late.name)
    cluster.clock.after(1, dispatcher.worker_joined, late)
    decode = cluster.workers["decode-0"].scheduler
    waiting = peak_of(cluster, lambda: sum(s.awaiting_kv for s in decode.sequences.values()), 20)
    timelines = cluster.run((0, distinct(0, 2000), 3, b"") for _ in range(200))
    assert sum(each.request.attempt.prefill is late for each in timelines) > 60
    assert 0 < waiting[0] <= 4 * 2, "each prefill worker's two steps touch at most four prompts"


def test_waiting_is_reported_as_queue_time():
    cluster = SimulatedCluster(pools(1, 1), "static", SLO, prefix_cache=False)
    state, prefill_s = cluster.dispatcher.cluster, COST_MODEL.prefill_s(0, 8000)
    queued = peak_of(cluster, lambda: len(cluster.dispatcher.queue), 1)
    wait_s = peak_of(cluster, lambda: state.predicted_wait_s, 1)
    last = cluster.run((0, distinct(0, 8000), 2, b"") for _ in range(10))[-1]
    stages_s = last.request.time_in_state_s
    assert queued[0] == 9
    assert stages_s[RequestState.PREFILLING] < 2 * prefill_s
    assert stages_s[RequestState.QUEUED] > 8 * prefill_s
    assert wait_s[0] == pytest.approx(last.ttft_s, rel=0.3)


def test_the_status_and_the_metrics_show_what_waits_and_how_far_it_is_split(tiny, monkeypatch):
    monkeypatch.setattr("router.scheduling.worker_state._MIN_BACKLOG_S", 0)
    with Cluster(tiny, policy="static", step_tokens=64) as cluster:
        assert cluster.client.status().split_summary == ""
        cluster.gates["prefill-0"].close()
        prompts = [random_prompt(200, seed) for seed in range(10)]
        streams = [cluster.client.stream(prompt, max_tokens=2) for prompt in prompts]
        # The first step, of 64 tokens, is running.
        eventually(lambda: cluster.client.status().pending_prompt_tokens == 2000 - 64)
        status, metrics = cluster.client.status(), cluster.http("/metrics")[2]
        cluster.gates["prefill-0"].open()
        for stream in streams:
            list(stream)
    assert status.queued == 9
    assert status.predicted_wait_s > 0
    assert (status.split_share, status.split_summary) == (
        1,
        "100% of recent prompt tokens were split.",
    )
    assert "phasesplit_pending_prompt_tokens 1936.0" in metrics
    assert "phasesplit_queued_requests 9.0" in metrics


def test_the_summary_says_why_the_rest_was_not_split():
    harness = Harness("prefill-0", "decode-0", policy="adaptive", blocks=10_000)
    harness.submit(3000)
    harness.submit(3000)
    assert harness.dispatcher.recent_routes.summary() == (
        "50% of recent prompt tokens were split; "
        "50% were prefilled on decode workers, to protect the TTFT."
    )
    harness.now_s += 200
    harness.dispatcher.tick()
    assert harness.dispatcher.recent_routes.summary() == ""


def test_requests_that_the_workers_have_room_for_do_not_fill_the_queue():
    harness = Harness("prefill-0", "decode-0", blocks=3310, max_queued=2)
    for _ in range(13):  # Eleven fit, and two more may wait.
        harness.dispatcher.queue.check_room(b"", is_resumed=False)
        harness.submit(4790)
    assert len(harness.dispatcher.queue) == 12
    with pytest.raises(Overloaded):
        harness.dispatcher.queue.check_room(b"", is_resumed=False)


def test_a_long_prompt_shares_its_worker_equally_with_another_keys_short_ones():
    cluster = SimulatedCluster(pools(0, 0, 1), "adaptive", SLO, prefix_cache=False)
    flood = [(0.01, distinct(0, 500), 1, b"b") for _ in range(400)]
    long, *short = cluster.run([(0, distinct(0, 40_000), 1, b"a"), *flood])
    ahead = [each for each in short if each.token_times_s[0] < long.token_times_s[0]]
    assert len(ahead) * 500 == pytest.approx(40_000, rel=0.2)
    assert min(each.ttft_s for each in short) < 0.5


def test_a_lower_priority_value_goes_first_within_a_key():
    harness = Harness()
    requests = [harness.request(tokens) for tokens in (10, 5000, 20)]
    for request, request.priority in zip(requests, (0, -1, 0), strict=True):
        harness.dispatcher.submit(request)
    assert [len(each.prompt_ids) for each in harness.dispatcher.queue] == [5000, 10, 20]


def test_the_second_token_is_in_time_on_a_decode_worker_whose_steps_are_full():
    cluster = SimulatedCluster(pools(1, 1), "adaptive", SLO, prefix_cache=False)
    timelines = cluster.run((index / 20, distinct(0, 2000), 4, b"") for index in range(200))
    split = [each for each in timelines if each.request.attempt.is_split]
    first_gaps_s = [each.token_times_s[1] - each.token_times_s[0] for each in split]
    assert 50 < len(split) < 190
    assert np.median(first_gaps_s) > SLO.itl_s / 2, "the steps were not full"
    assert np.percentile(first_gaps_s, 95) <= SLO.itl_s


@pytest.mark.parametrize("cause", ["a role change", "a missed ITL target"])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_streams_migrate_to_a_better_worker(cause, prefix_cache):
    streams = 20 if cause == "a role change" else 220
    cluster = SimulatedCluster(pools(1, 2), "adaptive", SLO, prefix_cache=prefix_cache)
    dispatcher = cluster.dispatcher
    source, target = (dispatcher.cluster.workers[f"decode-{index}"] for index in (0, 1))
    dispatcher.rebalancer.tick = lambda now_s: None
    for worker in (dispatcher.cluster.workers["prefill-0"], target):
        worker.draining = True
        cluster.clock.after(5, dispatcher.set_draining, worker, False)
    if cause == "a role change":
        cluster.clock.after(5, dispatcher.rebalancer.switch_role, source)
    timelines = cluster.run((0, distinct(index, 100), 300, b"") for index in range(streams))
    moved = [each for each in timelines if each.request.attempt.decode is target]
    assert len(moved) in ([streams] if cause == "a role change" else range(1, streams // 2))
    assert dispatcher.recoveries == 0
    assert max(np.diff(each.token_times_s).max() for each in moved) < 2.5 * SLO.itl_s


def keep_in_flight(cluster, count, until_s, next_prompt):
    """A closed loop for key "a": each of `count` callers sends again when its reply is over."""

    def caller(index):
        prompt = []
        while cluster.clock.now_s < until_s:
            prompt = next_prompt(index, prompt)
            request = cluster._submit(prompt, 2, b"a").request
            while not request.finish_reason:
                yield 0.01

    for index in range(count):
        cluster.clock.run_process(caller(index))


def test_another_keys_endless_short_prompts_do_not_starve_the_end_of_a_long_one():
    model = StepCostModel(0.015, 0.0015, 0, 0.001, 0)
    cpu = LLAMA_70B._replace(
        step_s=lambda work: sum(map(operator.mul, model, work)), cost_model=model, kv_tokens=50_000
    )
    cluster = SimulatedCluster({"mixed-0": cpu}, "adaptive", Slo(), prefix_cache=False)
    keep_in_flight(cluster, 32, 40, lambda index, earlier: distinct(0, 120))
    (long,) = cluster.run([(1, distinct(0, 2000), 2, b"b")])
    assert long.ttft_s < 4 * model.prefill_s(0, 2000)


def test_another_keys_conversations_do_not_starve_a_new_prompt():
    cluster = SimulatedCluster(pools(0, 0, 2), "adaptive", SLO)
    keep_in_flight(cluster, 100, 16, lambda index, earlier: earlier + distinct(index, 208))
    (new,) = cluster.run([(8, distinct(999, 1000), 2, b"b")])
    assert new.ttft_s < SLO.ttft_s


def test_a_short_prompt_overtakes_two_questions_about_one_long_document():
    document = distinct(0, 60_000)
    questions = [(0, document + distinct(index, 40), 2, b"a") for index in (1, 2)]
    cluster = SimulatedCluster(pools(1, 1), "static", SLO)
    *_, short = cluster.run([*questions, (0.5, distinct(3, 100), 2, b"b")])
    assert short.ttft_s < 1


def test_image_prompts_wait_in_the_router_for_the_encoder_and_text_passes_them():
    harness = Harness("prefill-0", "decode-0")
    for _ in range(5):
        request = harness.request(40)
        request.tiles = [Tile(b"digest", 0, range(4, 20), False)]
        harness.dispatcher.submit(request)
        harness.report("prefill-0", *map(Accepted, harness.workers["prefill-0"].reservations))
    assert len(harness.dispatcher.queue) == 3
    assert harness.submit(40, tenant=b"b").is_running


def test_a_drain_waits_for_a_held_first_token_which_may_have_the_prompts_logprobs():
    harness = Harness("prefill-0", "decode-0", policy="adaptive")
    request = harness.submit(100, max_tokens=50)
    harness.join("decode-1")
    harness.report("prefill-0", Accepted(0))
    harness.report("decode-0", Accepted(0), waiting=10)
    harness.report("prefill-0", token(0, 0, 9))
    harness.report("decode-0", KvReceived(0, 1))
    harness.dispatcher.set_draining(harness.workers["decode-0"], True)
    harness.dispatcher.migrator.empty(harness.workers["decode-0"])
    assert (request.tokens, request.attempt.id) == ([], 0)
    harness.report("decode-0", token(0, 0, 9))
    harness.dispatcher.tick()
    assert route(request) == ("decode-0", "decode-1")


def test_the_choices_of_a_short_prompt_spread_out_to_meet_the_itl_target():
    harness = Harness("prefill-0", "decode-0", "decode-1", policy="adaptive")
    first = harness.submit(distinct(0, 40))
    harness.report("prefill-0", Accepted(0), token(0, 0, 9))
    routes = []
    for num_decodes in (50, 95):
        harness.report("decode-0", Accepted(0), KvReceived(0, 1), num_decodes=num_decodes)
        choice = harness.request(distinct(0, 40))
        choice.first_choice = first
        harness.dispatcher.submit(choice)
        routes.append(route(choice)[1])
    assert routes == ["decode-0", "decode-1"]
