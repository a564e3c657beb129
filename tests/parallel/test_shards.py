"""Sharded logits are one rank's, bit for bit, also after KV has moved between degrees."""

import time
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phasesplit.core.errors import StartupError
from phasesplit.core.sharding import split_columns, split_kv_heads, split_query_heads
from phasesplit.engine.settings import EngineSettings, KvCacheDtype, Quantization
from phasesplit.kv_transfer.frames import Kind, KvRegion, TransferError, decode_frame
from phasesplit.model.config import read_config
from tests.support.models import quantized
from tests.support.models.checkpoints import FAMILIES, random_prompt, write_checkpoint
from tests.support.models.ranks import ThreadRanks

PAIRS = [(1, 2), (2, 1), (4, 2), (2, 4), (3, 4)]
FOUR_KEY_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
MODELS = {
    "dense, with biases": {"attention_bias": True, "mlp_bias": True},
    "3 KV heads": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 144},
    "windowed": FAMILIES["gemma3"],
    "experts": FAMILIES["mixtral"] | {"intermediate_size": 48},
    "fused experts and sinks": FAMILIES["gpt_oss"],
    "hybrid": FAMILIES["qwen3_5_moe"] | FOUR_KEY_HEADS,
    "unlike layers": FAMILIES["gemma4 with experts"],
    "shared KV": FAMILIES["gemma4 with shared KV"],
}
PROMPT_TOKENS = 70
TOKENS = random_prompt(PROMPT_TOKENS + 3)


@pytest.fixture(autouse=True)
def _without_kernel_check(monkeypatch):
    """It would run for each of a hundred ranks. The tests with real processes include it."""
    monkeypatch.setattr("phasesplit.engine.startup.rank.check_kernels", lambda *_: None)


def continued(ranks):
    """The logits of the decode steps after the prompt."""
    steps = range(PROMPT_TOKENS, len(TOKENS))
    return torch.cat([ranks.logits([TOKENS[position]], position) for position in steps])


def check_every_pair(folder, **settings):
    """Return one rank's logits."""
    ranks_of = cache(lambda degree: ThreadRanks(folder, degree, **settings))
    prompt, steps = ranks_of(1).logits(TOKENS[:PROMPT_TOKENS]), continued(ranks_of(1))
    for prefill, decode in (map(ranks_of, pair) for pair in PAIRS):
        assert prefill.digest() == decode.digest()
        assert prefill.logits(TOKENS[:PROMPT_TOKENS]).equal(prompt)
        decode.fetch_from(prefill, PROMPT_TOKENS)
        assert continued(decode).equal(steps)
    return torch.cat([prompt, steps])


@pytest.mark.parametrize("name", MODELS)
def test_logits_do_not_depend_on_either_degree(tmp_path, name):
    model = write_checkpoint(tmp_path, **MODELS[name])
    torch.testing.assert_close(check_every_pair(tmp_path), model.logits(TOKENS), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "stored_as", "settings"),
    [
        ("dense, with biases", quantized.gptq(symmetric=False, act_order=True), {}),
        ("experts", quantized.awq(group=16), {"kv_cache_dtype": KvCacheDtype.FP8}),
        ("hybrid", None, {"quantization": Quantization.INT4}),
        ("shared KV", None, {"quantization": Quantization.INT8}),
    ],
    ids=["GPTQ", "AWQ and FP8 KV", "int4", "int8"],
)
def test_quantized_logits_do_not_depend_on_either_degree(tmp_path, name, stored_as, settings):
    folder = write_checkpoint(tmp_path / "plain", **MODELS[name]).folder
    if stored_as:
        quantized.quantize(folder, tmp_path / "quantized", stored_as)
        folder = tmp_path / "quantized"
    assert check_every_pair(folder, **settings).isfinite().all()


@pytest.fixture
def prefilled(tmp_path):
    write_checkpoint(tmp_path, **MODELS["hybrid"] | {"num_key_value_heads": 4})
    (prefill := ThreadRanks(tmp_path, 1)).logits(TOKENS[:PROMPT_TOKENS])
    return prefill, ThreadRanks(tmp_path, 2)


def on_rows(change):
    """A `tamper` that changes each ROWS frame, and signs it again."""

    def tamper(data):
        frame = decode_frame(data, 7)
        return change(frame).encode(7) if frame.kind == Kind.ROWS else data

    return tamper


@pytest.mark.parametrize("group", [0, 1], ids=["KV", "recurrent state"])
def test_as_a_control_two_heads_swapped_in_transfer_change_the_logits(prefilled, group):
    prefill, decode = prefilled

    def swap(frame):
        if frame.region.group != group:
            return frame
        by_head = np.frombuffer(frame.payload, np.uint8).reshape(frame.region.num_rows, -1)
        by_head = by_head.reshape(len(by_head), 2 - group, 2, -1)  # KV has keys and then values.
        return frame._replace(payload=by_head[:, :, ::-1].tobytes())

    decode.fetch_from(prefill, PROMPT_TOKENS, on_rows(swap))
    assert (continued(decode) - continued(prefill)).abs().max() > 0.1


def test_a_head_that_is_missing_or_comes_twice_refuses_the_transfer(prefilled):
    prefill, decode = prefilled

    def as_first_heads(frame):
        return frame._replace(region=frame.region._replace(heads=range(2)))

    def only_one_head(frame):
        region = frame.region._replace(heads=frame.region.heads[:1])
        return frame._replace(region=region, payload=frame.payload[: len(frame.payload) // 2])

    with pytest.raises(TransferError, match="head 0 is missing, repeated or unexpected"):
        decode.fetch_from(prefill, PROMPT_TOKENS, on_rows(as_first_heads))
    with pytest.raises(TransferError, match="frames missing"):
        decode.fetch_from(prefill, PROMPT_TOKENS, on_rows(only_one_head))


@pytest.mark.parametrize(
    ("planned", "message"),
    [(lambda heads: heads[:1], "frames missing"), (lambda heads: [*heads, *heads], "repeated")],
)
def test_streams_that_leave_out_or_repeat_layers_refuse_the_transfer(
    prefilled, monkeypatch, planned, message
):
    prefill, decode = prefilled
    one_group_each = lambda layout, regions: planned([[each] for each in regions])  # noqa: E731
    monkeypatch.setattr("decode_worker.fetcher._stripes_of", one_group_each)
    with pytest.raises(TransferError, match=message):
        decode.fetch_from(prefill, PROMPT_TOKENS)


def test_rank_0_reports_a_layer_only_once_a_slower_rank_has_stored_it(tiny):
    ranks, seen = ThreadRanks(tiny.folder, 2), []
    ranks.fill_with_nan()
    slower = ranks.stagings[1]
    slots, rows = slower.slots_of(ranks.blocks, 0, 0), np.empty(PROMPT_TOKENS * 32, np.float32)

    def on_layer_stored(rank, layer):
        if rank == 1:
            return time.sleep(0.1)
        region = KvRegion(0, range(layer, layer + 1), range(PROMPT_TOKENS), range(1, 2))
        slower.read(region, slots, rows.data)
        seen.append(np.isfinite(rows).all())

    ranks.logits(TOKENS[:PROMPT_TOKENS], on_layer_stored=on_layer_stored)
    assert seen == [True] * 3


def test_each_head_moves_once_for_each_rank_that_holds_it(tiny):
    (prefill := ThreadRanks(tiny.folder, 4)).logits(TOKENS[:PROMPT_TOKENS])
    whole_bytes = PROMPT_TOKENS * 3 * 2 * 2 * 16 * 4  # 3 layers, 2 heads of 16, in float32.
    assert ThreadRanks(tiny.folder, 2).fetch_from(prefill, PROMPT_TOKENS) == whole_bytes
    assert ThreadRanks(tiny.folder, 4).fetch_from(prefill, PROMPT_TOKENS) == 2 * whole_bytes


@given(st.integers(1, 16), st.integers(1, 8), st.integers(1, 64))
def test_every_query_head_is_on_one_rank_with_its_kv_head(kv_heads, group, degree):
    degree = min(degree, kv_heads * group)
    queries = split_query_heads(kv_heads * group, kv_heads, degree)
    assert [head for own in queries for head in own] == list(range(kv_heads * group))
    for own, own_kv in zip(queries, split_kv_heads(kv_heads, degree), strict=True):
        assert {head // group for head in own} == set(own_kv)


@given(st.integers(64, 300_000), st.integers(1, 64))
def test_columns_are_split_almost_evenly(columns, degree):
    parts = split_columns(columns, degree)
    assert [part.start for part in parts] == [0, *(part.stop for part in parts[:-1])]
    assert (len(parts), parts[-1].stop) == (degree, columns)
    assert 0 < min(map(len, parts)) <= max(map(len, parts)) <= 1.07 * columns / degree + 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 5}, "degree is 5, but a layer of this model has only 4 heads"),
        ({"tensor_parallel": 3, "device": "cuda:0, cuda:1"}, "names 2 devices, and .* is 3"),
    ],
)
def test_a_degree_that_cannot_work_is_refused(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        EngineSettings(**settings).check_model(read_config(tiny.folder))
