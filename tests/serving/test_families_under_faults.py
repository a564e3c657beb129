"""Every family gives transformers' tokens across preemption, a lost worker and a migration."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.migration import drain_now, replies_of, start_on_the_first_worker, watch_prefills
from tests.support.models.checkpoints import (
    FAMILIES,
    WINDOW,
    random_prompt,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.gpu_like import gpu_like
from tests.support.recovery import hold_after_decodes
from tests.support.tampering import tampering

GREEDY = {"temperature": 0, "ignore_eos": True}
EDGES = (15, 16, 17, WINDOW - 1, WINDOW, WINDOW + 1, 55, 56, 64)
"""Prompt lengths on both sides of a block's end and a window's, and of the first freed block."""
VARIANTS = ("mistral without a window", "qwen2", "qwen3", "gemma3")
"""Each of these has another entry of its family, which asks more of the cache."""


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    def write(name):
        if name not in written:
            write_tokenizer(folder := tmp_path_factory.mktemp("family"))
            written[name] = write_checkpoint(folder, **FAMILIES[name])
        return written[name]

    written = {}
    return write


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in VARIANTS])
def test_preemption_and_a_lost_worker_change_no_token(checkpoint_of, name):
    model, prompts = checkpoint_of(name), [random_prompt(length) for length in EDGES]
    settings = {"step_tokens": 24, "kv_cache_tokens": 128, "prefix_cache": True}
    with FixedSplit(model, **settings) as cluster, ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(
            pool.map(lambda p: cluster.client.generate(p, max_tokens=36, **GREEDY), prompts)
        )
        assert any(reply.route.recoveries for reply in replies), "nothing was preempted"
        hold_after_decodes(cluster, "decode-0", 20)
        survivor = pool.submit(cluster.client.generate, prompts[-1], max_tokens=36, **GREEDY)
        eventually(lambda: cluster.gates["decode-0"].waiting)
        cluster.add_worker("decode-1")
        cluster.stop("decode-0")
        assert survivor.result().route.recoveries == 1
    expected = [model.greedy(prompt, 36) for prompt in prompts]
    assert [each.token_ids for each in (*replies, survivor.result())] == [*expected, expected[-1]]


@pytest.mark.parametrize("name", ["gemma3 untied", "mistral"])
def test_only_the_window_is_moved_and_the_result_is_the_same(checkpoint_of, name, kv_transport):
    model, prompt = checkpoint_of(name), random_prompt(8 * 32)
    with FixedSplit(model, step_tokens=40, backend=gpu_like) as cluster:
        reply = cluster.client.generate(prompt, max_tokens=20, **GREEDY)
    config = model.reference.config
    sliding = getattr(config, "layer_types", ["sliding_attention"] * 3).count("sliding_attention")
    # The window of 24 tokens is sent from a multiple of 32.
    rows = sliding * 32 + (3 - sliding) * len(prompt)
    assert reply.route.kv_bytes == rows * 2 * config.num_key_value_heads * config.head_dim * 4
    assert reply.token_ids == model.greedy(prompt, 20)


@pytest.mark.parametrize("name", ["gemma3 untied", "qwen3_5"])
def test_control_zeroing_the_transferred_window_or_state_changes_the_tokens(checkpoint_of, name):
    async def zero(frame, data, attempt_id):
        if frame.region.group != len(cluster.workers["decode-0"].engine.staging.layout.groups) - 1:
            return [data]
        return [frame._replace(payload=bytes(len(frame.payload))).encode(attempt_id)]

    model, prompt = checkpoint_of(name), random_prompt(100)
    with FixedSplit(model) as cluster, tampering(cluster, zero):
        reply = cluster.client.generate(prompt, max_tokens=20, **GREEDY)
    assert reply.route.recoveries == 0
    assert reply.token_ids != model.greedy(prompt, 20)


@pytest.mark.parametrize("name", ["gemma3 untied", "qwen3_5"])
def test_a_migration_moves_windows_and_state_without_a_new_prefill(
    checkpoint_of, name, monkeypatch
):
    monkeypatch.setattr("router.scheduling.migration._STEP_TIMEOUT_S", 1000)
    model, prompts = checkpoint_of(name), [random_prompt(length) for length in (200, 215)]
    with Cluster(model, 0, 0, 2) as cluster:
        streams = start_on_the_first_worker(cluster, prompts, max_tokens=200, **GREEDY)
        lengths = watch_prefills(cluster)
        drain_now(cluster)
        cluster.gates["mixed-0"].open()
        replies = replies_of(streams)
    assert [reply.route.decode_worker for reply in replies] == ["mixed-1"] * 2
    assert sum(lengths) <= len(prompts) * 2 * 2 * BLOCK_TOKENS
    assert [reply.token_ids for reply in replies] == [model.greedy(p, 200) for p in prompts]


@pytest.mark.parametrize("pools", [(1, 1, 0), (2, 2, 0), (0, 0, 2)])
def test_a_hybrids_later_turns_have_nine_tenths_of_their_history_cached(checkpoint_of, pools):
    model, history = checkpoint_of("qwen3_5"), []
    # Loose targets, so that a slow moment does not send a turn away from its history.
    with Cluster(model, *pools, slo=(60, 60)) as cluster:
        for turn, length in enumerate((200, 30, 30)):
            prompt = history + random_prompt(length, turn)
            reply = cluster.client.generate(prompt, max_tokens=100, **GREEDY)
            assert reply.usage.cached_tokens >= 0.9 * len(history)
            assert reply.token_ids == model.greedy(prompt, 100)
            history = prompt + reply.token_ids
            eventually(cluster.is_idle)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4 with shared KV"])
def test_overlapped_steps_with_grammars_and_logprobs_equal_unsplit_ones(checkpoint_of, name):
    """The same bits, with graphs and staging buffers as on a GPU, and from the prefix cache."""
    model, shared = checkpoint_of(name), random_prompt(70)
    requests = [
        {"prompt": shared + random_prompt(5 * seed), "seed": seed, "logprobs": 2, "max_tokens": 40}
        | ({"regex": "[0-9]{30}"} if seed % 2 else {"frequency_penalty": 1, "ignore_eos": True})
        for seed in range(1, 6)
    ]

    def replies(cluster):
        with cluster, ThreadPoolExecutor(3) as pool:
            each = pool.map(lambda request: cluster.client.generate(**request), requests * 2)
            return [(reply.token_ids, reply.logprobs) for reply in each]

    overlapped = FixedSplit(model, backend=gpu_like, step_tokens=32, prefix_cache=True)
    assert replies(overlapped) == replies(FixedSplit(model, 0, 0, 1))


def test_a_hybrids_state_crosses_every_transport(checkpoint_of, kv_transport):
    model, prompt = checkpoint_of("qwen3_5"), random_prompt(70)
    with FixedSplit(model, step_tokens=32) as cluster:
        reply = cluster.client.generate(prompt, max_tokens=20, **GREEDY)
    assert (reply.token_ids, reply.route.recoveries) == (model.greedy(prompt, 20), 0)


def test_a_hybrid_that_was_just_handed_off_migrates_without_a_new_prefill(
    checkpoint_of, monkeypatch
):
    monkeypatch.setattr("router.scheduling.migration._STEP_TIMEOUT_S", 1000)
    model, prompt = checkpoint_of("qwen3_5"), random_prompt(193)
    with FixedSplit(model, prefix_cache=True) as cluster:
        hold_after_decodes(cluster, "decode-0", 2)
        stream = cluster.client.stream(prompt, max_tokens=600, **GREEDY)
        eventually(lambda: cluster.gates["decode-0"].waiting)
        cluster.add_worker("decode-1")
        eventually(lambda: cluster.state_of("decode-1").state == "ready")
        lengths = watch_prefills(cluster)
        drain_now(cluster, "decode-0")
        cluster.gates["decode-0"].open()
        (reply,) = replies_of([stream])
    assert reply.route.decode_worker == "decode-1"
    assert sum(lengths) < len(prompt) / 2
    assert reply.token_ids[:60] == model.greedy(prompt, 60)
