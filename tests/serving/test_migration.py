"""Draining a worker moves its streams to another with their KV."""

import pytest

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from tests.support.cluster import Cluster, eventually
from tests.support.migration import drain_now, replies_of, start_on_the_first_worker, watch_prefills
from tests.support.models.checkpoints import random_prompt
from tests.support.recovery import PENALTIES, assert_same

OPTIONS = {"seed": 1, "max_tokens": 600, "ignore_eos": True, "logprobs": 1, **PENALTIES}


@pytest.fixture(autouse=True)
def _patient_with_held_workers(monkeypatch):
    monkeypatch.setattr("router.scheduling.migration._STEP_TIMEOUT_S", 1000)


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.slow
def test_sixteen_long_streams_move_without_being_prefilled_again(tiny, server, prefix_cache):
    prompts = [random_prompt(1400, seed=seed) for seed in range(16)]
    settings = {"kv_cache_tokens": 40_000, "step_tokens": 2048, "slo": (100, 100)}
    with Cluster(tiny, 0, 0, 2, prefix_cache=prefix_cache, **settings) as cluster:
        streams = start_on_the_first_worker(cluster, prompts, **OPTIONS)
        prefills = watch_prefills(cluster)
        drain_now(cluster)
        cluster.gates["mixed-0"].open()
        replies = replies_of(streams)
    assert {(r.route.decode_worker, r.route.reason, r.route.recoveries) for r in replies} == {
        ("mixed-1", "migrated", 0)
    }
    assert max(prefills) <= BLOCK_TOKENS
    token_bytes = 3 * 2 * 2 * 16 * 4  # Layers, keys and values, heads, head size, float32.
    moved_tokens = max(reply.route.kv_bytes for reply in replies) / token_bytes
    assert (moved_tokens < 600) == prefix_cache, "a pre-copy leaves only new tokens for the pause"
    for index in (0, 15):
        assert_same(replies[index], server.client.generate(prompts[index], **OPTIONS))


@pytest.mark.parametrize("lost", ["mixed-0", "mixed-1"])
@pytest.mark.parametrize("prefix_cache", [True, False], ids=["in the pre-copy", "in the move"])
def test_a_stream_is_unchanged_if_either_worker_dies_during_its_move(
    tiny, server, lost, prefix_cache
):
    prompt, options = random_prompt(100), OPTIONS | {"max_tokens": 200}
    with Cluster(tiny, 0, 0, 2, prefix_cache=prefix_cache) as cluster:
        streams = start_on_the_first_worker(cluster, [prompt], **options)
        drain_now(cluster)
        eventually(lambda: cluster.workers["mixed-1"].engine.scheduler.sequences)
        cluster.stop(lost)
        cluster.gates["mixed-0"].open()
        cluster.add_worker("mixed-2")
        (reply,) = replies_of(streams)
    assert_same(reply, server.client.generate(prompt, **options))


def test_a_stream_with_a_grammar_moves_too(tiny, server):
    options = {"seed": 1, "regex": "[0-9]{200}"}
    with Cluster(tiny, 0, 0, 2) as cluster:
        streams = start_on_the_first_worker(cluster, [[5, 6, 7]], **options)
        drain_now(cluster)
        cluster.gates["mixed-0"].open()
        (reply,) = replies_of(streams)
    assert reply.route.reason == "migrated"
    assert_same(reply, server.client.generate([5, 6, 7], **options))
