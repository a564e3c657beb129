"""With `--kv-cache-dtype fp8`, a split reply equals an unsplit one, and moves fewer bytes."""

import pytest

from phasesplit.engine.settings import KernelChoice, KvCacheDtype
from tests.support.cluster import Cluster, FixedSplit
from tests.support.models.checkpoints import FAMILIES, random_prompt, write_checkpoint

OPTIONS = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
PROMPT_TOKENS = 100


def split_and_unsplit(model, **settings):
    prompt, settings["kv_cache_dtype"] = random_prompt(PROMPT_TOKENS), KvCacheDtype.FP8
    with FixedSplit(model, **settings) as cluster:
        split = cluster.client.generate(prompt, logprobs=0, **OPTIONS)
    with Cluster(model, 0, 0, 1, **settings) as cluster:
        unsplit = cluster.client.generate(prompt, logprobs=0, **OPTIONS)
    assert (split.route.decode_worker, split.route.recoveries) == ("decode-0", 0)
    assert split.token_ids == unsplit.token_ids
    return split, unsplit


@pytest.mark.parametrize("kernels", KernelChoice)
def test_a_hand_off_moves_one_byte_for_each_value(tiny, kernels):
    split, _ = split_and_unsplit(tiny, kernels=kernels)
    # 3 layers, keys and values, 2 heads of 16. That is half of what bfloat16 takes.
    assert split.route.kv_bytes == PROMPT_TOKENS * 3 * 2 * 2 * 16


@pytest.mark.parametrize("family", ["gemma4 with shared KV", "qwen3_5"], ids=["windows", "hybrid"])
def test_logprobs_are_identical_too(tmp_path, family):
    split, unsplit = split_and_unsplit(write_checkpoint(tmp_path, **FAMILIES[family]))
    assert split.logprobs == unsplit.logprobs
