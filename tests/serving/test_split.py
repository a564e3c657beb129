"""Tokens through the split path are those of transformers, and of an undisturbed worker."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phasesplit.engine.settings import Dtype, KernelChoice
from tests.support.cluster import FixedSplit, eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.tampering import tampering

GREEDY = {"temperature": 0, "ignore_eos": True}
# 3 layers, keys and values, 2 heads of 16 floats.
KV_BYTES_PER_TOKEN = 3 * 2 * 2 * 16 * 4


# Blocks hold 16 tokens and chunks 32.
@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 500])
def test_greedy_tokens_match_transformers_around_block_and_chunk_edges(split, tiny, length):
    prompt = random_prompt(length)
    reply = split.client.generate(prompt, max_tokens=35, **GREEDY)
    assert reply.token_ids == tiny.greedy(prompt, 35)
    assert (reply.route.prefill_worker, reply.route.decode_worker) == ("prefill-0", "decode-0")
    assert (reply.route.kv_bytes, reply.route.recoveries) == (length * KV_BYTES_PER_TOKEN, 0)
    assert vars(reply.usage) == {
        "prompt_tokens": length,
        "completion_tokens": 35,
        "cached_tokens": 0,
    }


@pytest.mark.parametrize("length", [2, 16, 33, 65])
def test_control_wrong_kv_under_a_valid_checksum_changes_the_tokens(tiny, length):
    async def zero(frame, data, attempt_id):
        return [frame._replace(payload=bytes(len(frame.payload))).encode(attempt_id)]

    prompt = random_prompt(length)
    with FixedSplit(tiny) as cluster, tampering(cluster, zero):
        reply = cluster.client.generate(prompt, max_tokens=35, **GREEDY)
    assert reply.route.recoveries == 0
    assert reply.token_ids != tiny.greedy(prompt, 35)


def test_the_reference_kernels_and_the_tuned_ones_can_exchange_kv(tiny):
    prompt = random_prompt(40)
    for reference in ("prefill-0", "decode-0"):
        with FixedSplit(tiny, prefill=0, decode=0) as cluster:
            for name in ("prefill-0", "decode-0"):
                choice = KernelChoice.REFERENCE if name == reference else KernelChoice.AUTO
                cluster.add_worker(name, kernels=choice)
            eventually(lambda cluster=cluster: cluster.router.service.can_serve)
            reply = cluster.client.generate(prompt, max_tokens=20, **GREEDY)
        assert reply.token_ids == tiny.greedy(prompt, 20)


def test_the_repetition_penalty_matches_transformers_across_the_hand_off(split, tiny):
    prompt = random_prompt(40)
    reply = split.client.generate(prompt, max_tokens=40, repetition_penalty=1.5, **GREEDY)
    assert reply.token_ids == tiny.greedy(prompt, 40, repetition_penalty=1.5)
    assert reply.token_ids != tiny.greedy(prompt, 40)


def test_only_the_request_that_asks_gets_logprobs_and_for_its_first_token_too(split, tiny):
    prompt = random_prompt(20)
    with split.client.stream(random_prompt(9), max_tokens=1500, **GREEDY) as other:
        assert next(other).logprobs is None
        reply = split.client.generate(prompt, max_tokens=10, logprobs=3, seed=1, ignore_eos=True)
    expected = tiny.logits(prompt + reply.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    for entry, row in zip(reply.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert list(entry.top) == torch.topk(row, 3).indices.tolist()


def test_seeded_requests_are_the_same_split_or_not_and_preempted_or_not(tiny):
    options = {"max_tokens": 90, "ignore_eos": True, "logprobs": 1, "top_p": 0.95, "top_k": 100}
    options |= {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}

    def generate(cluster, at_once):
        def one(seed):
            return cluster.client.generate(random_prompt(10 + 5 * seed), seed=seed, **options)

        with cluster, ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(one, range(8)))

    unsplit = {"prefill": 0, "decode": 0, "mixed": 1, "dtype": Dtype.BFLOAT16}
    calm = generate(FixedSplit(tiny, **unsplit), at_once=1)
    assert not any(reply.route.recoveries or reply.route.kv_bytes for reply in calm)
    assert len({tuple(reply.token_ids) for reply in calm}) == 8
    tight = {"kv_cache_tokens": 192, "step_tokens": 13}
    for shape in ({"dtype": Dtype.BFLOAT16}, unsplit):
        crowded = generate(FixedSplit(tiny, **shape, **tight), at_once=8)
        assert any(reply.route.recoveries for reply in crowded)
        assert [(r.token_ids, r.text, r.logprobs, r.usage) for r in crowded] == [
            (r.token_ids, r.text, r.logprobs, r.usage) for r in calm
        ]


def test_a_reply_can_be_repeated_from_the_seed_that_it_reports(split):
    first, second = (split.client.generate([9], max_tokens=20, ignore_eos=True) for _ in range(2))
    again = split.client.generate([9], max_tokens=20, ignore_eos=True, seed=first.seed)
    assert again.token_ids == first.token_ids != second.token_ids
