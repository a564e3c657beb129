"""Speculation and the KV tier change no token, logprob or count, in any combination."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from phasesplit.engine.settings import KvCacheDtype
from tests.reuse.drafting import draft_from
from tests.reuse.tiers import wait_until_saved
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.models.checkpoints import (
    FAMILIES,
    random_prompt,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.gpu_like import gpu_like
from tests.support.recovery import LETTERS, PENALTIES, assert_same, hold_after_decodes

ITEM = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}}
ITEM |= {"required": ["colour"], "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 3, "maxItems": 3}
OPTIONS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 1, "top_p": 0.9, "ignore_eos": True, "logprobs": 3},
    {
        "temperature": 0.7,
        "min_tokens": 30,
        "stop_token_ids": [*range(40)],
        "logprobs": 0,
        **PENALTIES,
    },
    {"temperature": 1, "json_schema": SCHEMA, "max_tokens": 90, "logprobs": 2, **PENALTIES},
    {"temperature": 1, "regex": "[a-z]{9} and then [0-9]{9}"},
]
REQUESTS = [
    {"prompt": random_prompt(70 + 3 * seed, seed), "seed": seed, "max_tokens": 50} | options
    for seed, options in enumerate(OPTIONS)
]
COMBINATIONS = {
    "full attention": ("qwen2", {}, {}),
    "an FP8 cache": ("qwen2", {"kv_cache_dtype": KvCacheDtype.FP8}, {}),
    "windows, with graphs and overlapped steps": ("gemma3 untied", {}, {"backend": gpu_like}),
    "recurrent state and experts": ("qwen3_5_moe", {}, {}),
    "recurrent state, with graphs": ("qwen3_5", {}, {"backend": gpu_like}),
}


def replies_of(cluster, requests=REQUESTS):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: cluster.client.generate(**request), requests))


def texts_of(replies, requests=REQUESTS):
    return [each["prompt"] + reply.token_ids for each, reply in zip(requests, replies, strict=True)]


def assert_all_same(replies, expected):
    for reply, each in zip(replies, expected, strict=True):
        assert_same(reply, each)


def kill_after_steps(cluster, name, steps, generate):
    hold_after_decodes(cluster, name, steps)
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(generate)
        eventually(lambda: cluster.gates[name].waiting)
        cluster.add_worker("decode-1")
        cluster.stop(name)
        return replies.result()


def checkpoint(tmp_path, family, **changes):
    (folder := tmp_path / "model").mkdir()
    write_tokenizer(folder)
    return write_checkpoint(folder, **FAMILIES[family] | changes)


@pytest.mark.usefixtures("eager_loads")
@pytest.mark.parametrize("combination", COMBINATIONS)
def test_replies_are_the_same_across_a_killed_worker_and_a_restart(
    combination, tmp_path, monkeypatch
):
    family, settings, runtime = COMBINATIONS[combination]
    model = checkpoint(tmp_path, family)
    with FixedSplit(model, 0, 0, 1, speculation=False, **settings) as plain:
        expected = replies_of(plain)
    if not settings:
        assert expected[0].token_ids == model.greedy(REQUESTS[0]["prompt"], 50)
    assert expected[3].finish_reason == expected[4].finish_reason == "stop"
    draft_from(monkeypatch, texts_of(expected))
    settings = settings | runtime | {"kv_cache_dir": tmp_path, "prefix_cache": True}

    with FixedSplit(model, step_tokens=40, **settings) as cluster:
        replies = kill_after_steps(cluster, "decode-0", 4, lambda: replies_of(cluster))
        counts = cluster.dispatcher.cluster.counts
        for request in REQUESTS:
            wait_until_saved(cluster, request["prompt"], 3)
    assert_all_same(replies, expected)
    assert any(reply.route.recoveries for reply in replies)
    assert 50 < counts.accepted_draft_tokens < counts.draft_tokens

    with FixedSplit(model, **settings) as restarted:
        wait_until_saved(restarted, REQUESTS[0]["prompt"], 3)
        replies = replies_of(restarted)
        loaded_tokens = restarted.dispatcher.cluster.counts.kv_tier_loaded_tokens
    assert_all_same(replies, expected)
    assert all(reply.usage.cached_tokens >= 48 for reply in replies)
    assert loaded_tokens == sum(reply.usage.cached_tokens for reply in replies)


@pytest.mark.usefixtures("eager_loads")
@pytest.mark.slow
def test_ranks_verify_drafts_and_share_the_tier_with_another_degree(tmp_path, monkeypatch):
    model = checkpoint(tmp_path, "qwen3_5", linear_num_key_heads=4, linear_num_value_heads=4)
    settings, saved, unsaved = {"kv_cache_dir": tmp_path, "prefix_cache": True}, *REQUESTS[1:3]
    with FixedSplit(model, 0, 0, 1, speculation=False) as plain:
        expected = replies_of(plain)
    draft_from(monkeypatch, texts_of(expected))
    with FixedSplit(model, 0, 0, 1, **settings) as single:
        single.client.generate(**saved)
        wait_until_saved(single, saved["prompt"], 4)
        with FixedSplit(model, 0, 0, 1, tensor_parallel=3, **settings) as sharded:
            wait_until_saved(sharded, saved["prompt"], 4)
            replies = replies_of(sharded)
            assert sharded.dispatcher.cluster.counts.accepted_draft_tokens > 50
            wait_until_saved(single, unsaved["prompt"], 4)
        from_ranks = single.client.generate(**unsaved)
    assert_all_same([*replies, from_ranks], [*expected, expected[2]])
    assert replies[1].usage.cached_tokens == from_ranks.usage.cached_tokens == 64


@pytest.fixture(scope="module")
def unspeculated(tiny):
    with Cluster(tiny, speculation=False) as cluster:
        yield cluster


@pytest.mark.parametrize("ending", ["a stop token", "a stop string", "max_tokens"])
def test_a_draft_that_crosses_the_end_of_a_reply_adds_nothing(
    unspeculated, server, monkeypatch, ending
):
    request = {"prompt": random_prompt(20), "seed": 1, "logit_bias": LETTERS, "logprobs": 1}
    whole = unspeculated.client.generate(**request, max_tokens=60, ignore_eos=True)
    request |= {
        "a stop token": {"stop_token_ids": whole.token_ids[9:10], "max_tokens": 60},
        "a stop string": {"stop": [whole.text[9:12]], "max_tokens": 60},
        "max_tokens": {"max_tokens": 9},
    }[ending]
    expected, before = unspeculated.client.generate(**request), server.dispatcher.cluster.counts
    draft_from(monkeypatch, [request["prompt"] + whole.token_ids], wrong_every=1000)

    assert_same(server.client.generate(**request), expected)
    assert len(expected.token_ids) < 40
    assert server.dispatcher.cluster.counts.accepted_draft_tokens > before.accepted_draft_tokens
    assert not any(unspeculated.dispatcher.cluster.counts)
