"""What a caller may ask, how replies end, and how bad requests are refused."""

import math
import shutil

import pytest

from phasesplit import InvalidRequest
from tests.support.cluster import Cluster, eventually
from tests.support.models.checkpoints import (
    EOS,
    VOCAB_SIZE,
    edit_json,
    random_prompt,
    sentencepiece_tokenizer,
)

GREEDY = {"temperature": 0, "ignore_eos": True}
TOKENIZER = sentencepiece_tokenizer()
# Only whole words, so that a random model writes text and not stray bytes.
WORDS = {"logit_bias": dict.fromkeys(range(259, VOCAB_SIZE), 100), "seed": 3}

BAD_REQUESTS = [
    ("", {}, "empty"),
    ([], {}, "empty"),
    ([5, -1], {}, "token id -1.*0 to 319"),
    ([VOCAB_SIZE], {}, "token id 320"),
    ([2**70], {}, "must be text"),
    ([1.5], {}, "must be text"),
    (None, {}, "must be text"),
    (b"bytes", {}, "must be text"),
    ("\ud800", {}, "must be text"),
    ([{"role": "user"}], {}, "no content"),
    ([{"content": "hi"}], {}, "needs a role"),
    ([{"role": "pirate", "content": "hi"}], {}, "Unknown role"),
    ([5] * 2040, {"max_tokens": 9}, "2040 tokens plus max_tokens of 9 make 2049.*holds 2048"),
    ([5] * 2048, {}, "2048 tokens"),
    ([5] * 10**6, {}, "1000000 tokens.*2048"),
    ("x" * 10**7, {}, "10000000 characters.*2048"),
    ("x" * 2 * 10**7, {}, "bytes.*16777216"),
    ([5], {"stop_token_ids": [-1]}, "stop_token_ids has the token id -1"),
    ([5], {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids has the token id 320"),
    ([5], {"logit_bias": {-1: 1}}, "logit_bias has the token id -1"),
    ([5], {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias has the token id 320"),
    ([5], {"logit_bias": {5: math.nan}}, r"logit_bias\[5\] is nan"),
    ([5], {"max_tokens": 0}, "max_tokens is 0"),
    ([5], {"max_tokens": "ten"}, "max_tokens cannot be 'ten'"),
    ([5], {"max_tokens": 3, "min_tokens": 4}, "min_tokens is 4.*to 3"),
    ([5], {"temperature": -1}, "temperature is -1"),
    ([5], {"repetition_penalty": 0}, "repetition_penalty is 0"),
    ([5], {"logprobs": 21}, "logprobs is 21.*20"),
    ([5], {"seed": 2**64}, "seed cannot be"),
    ([5], {"stop": "x" * 1025}, "length of a stop string is 1025"),
    ([5], {"stop": ["x"] * 65}, "65.*64"),
    ([5], {"temprature": 1}, "no option 'temprature'"),
    *(
        ([5], {name: math.nan}, f"{name} is nan")
        for name in ("temperature", "top_p", "min_p", "timeout", "repetition_penalty")
    ),
    ([5], {"presence_penalty": math.nan}, "presence_penalty is nan"),
    ([5], {"frequency_penalty": math.inf}, "frequency_penalty is inf"),
]


@pytest.mark.parametrize(("prompt", "options", "message"), BAD_REQUESTS, ids=lambda _: "")
def test_a_bad_request_is_refused_before_its_first_chunk(server, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        next(server.client.stream(prompt, **options))


def test_bad_requests_leave_a_running_stream_unharmed(split, tiny):
    prompt = random_prompt(20)
    split.gates["decode-0"].close()
    stream = split.client.stream(prompt, max_tokens=30, **GREEDY)
    eventually(lambda: split.gates["decode-0"].waiting)
    for bad_prompt, options, _ in BAD_REQUESTS:
        with pytest.raises(InvalidRequest):
            split.client.generate(bad_prompt, **options)
    split.gates["decode-0"].open()
    assert [token for chunk in stream for token in chunk.token_ids] == tiny.greedy(prompt, 30)


def test_a_first_token_of_eos_ends_the_reply(server):
    reply = server.client.generate("the", logit_bias={EOS: 100}, max_tokens=9)
    assert (reply.token_ids, reply.text, reply.finish_reason) == ([EOS], "", "stop")


def test_one_token_needs_no_decode_worker(split, tiny):
    reply = split.client.generate([9, 8], max_tokens=1, **GREEDY)
    assert (reply.token_ids, reply.finish_reason) == (tiny.greedy([9, 8], 1), "length")
    assert (reply.route.decode_worker, reply.route.kv_bytes) == ("prefill-0", 0)


def test_min_tokens_and_ignore_eos_put_off_the_end(server):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 9}
    assert server.client.generate("the", min_tokens=4, **eager).token_ids.index(EOS) == 4
    assert server.client.generate("the", ignore_eos=True, **eager).token_ids == [EOS] * 9


def test_a_stop_token_ends_the_reply_as_in_transformers(server, tiny):
    prompt = random_prompt(12)
    stop = tiny.greedy(prompt, 8)[-1]
    reply = server.client.generate(prompt, stop_token_ids=[stop], **GREEDY)
    assert reply.token_ids == tiny.greedy(prompt, 99, eos_token_id=stop)
    assert reply.finish_reason == "stop"


def test_without_max_tokens_the_reply_fills_the_context(server):
    reply = server.client.generate([5] * 2040, **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (8, "length")


def test_text_continues_the_prompt_and_a_chat_reply_stands_alone(server):
    space_first = {"logit_bias": {TOKENIZER.token_to_id("▁the"): 100}, "max_tokens": 2}
    assert server.client.generate("and", **space_first).text == " the the"
    assert server.client.chat([{"role": "user", "content": "hi"}], **space_first).text == "the the"


def test_stop_strings_across_tokens(server):
    def generate(max_tokens, **options):
        return server.client.generate("the", max_tokens=max_tokens, **WORDS, **options)

    def text_of(token_ids):
        return TOKENIZER.decode(TOKENIZER.encode("the").ids + token_ids).removeprefix("the")

    ids = generate(12).token_ids
    before, stop = text_of(ids[:5]), text_of(ids[:9])[len(text_of(ids[:5])) :]
    stopped, near_miss = generate(12, stop=stop), generate(8, stop=stop)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == (before, ids[:9], "stop")
    assert (near_miss.text, near_miss.finish_reason) == (text_of(ids[:8]), "length")
    assert generate(12, stop=stop, min_tokens=10).text == text_of(ids)


def test_the_models_defaults_apply_until_a_request_overrides_them(tiny, tmp_path):
    model = shutil.copytree(tiny.folder, tmp_path / "model")
    prompt = random_prompt(10)
    greedy = tiny.greedy(prompt, 6)
    defaults = {
        "do_sample": True,
        "top_k": 1.0,
        "max_new_tokens": 3,
        "eos_token_id": [2, greedy[4]],
    }
    edit_json(model / "generation_config.json", **defaults)
    with Cluster(model) as cluster:
        generate = cluster.client.generate
        assert generate(prompt).token_ids == greedy[:3]
        assert generate(prompt, max_tokens=6).token_ids == greedy[:5]
        assert generate(prompt, top_k=0, temperature=50, seed=1).token_ids != greedy[:3]


def test_a_model_without_a_tokenizer_takes_token_ids(tiny, tmp_path):
    model = shutil.copytree(tiny.folder, tmp_path / "model", ignore=shutil.ignore_patterns("tok*"))
    with Cluster(model) as cluster:
        reply = cluster.client.generate([7, 8], max_tokens=5, **GREEDY)
        assert (reply.token_ids, reply.text) == (tiny.greedy([7, 8], 5), "")
        with pytest.raises(InvalidRequest, match="no tokenizer"):
            cluster.client.generate("text")
