"""OpenAI's own client against a split server. The expected values are transformers'."""

import json

import pytest
import torch
from openai import BadRequestError, NotFoundError, RateLimitError
from pytest import approx  # noqa: PT013
from transformers import AutoTokenizer

from tests.support.cluster import FixedSplit, eventually
from tests.support.models.checkpoints import random_prompt

GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
HELLO = [{"role": "user", "content": "hello there"}]
LETTERS = {str(token_id): 100 for token_id in range(260, 312)}
"""A bias that keeps the tiny model to whole characters."""


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny.folder)


def letters(tiny, prompt_ids, count):
    bias = [[[int(token_id)], float(value)] for token_id, value in LETTERS.items()]
    return tiny.greedy(prompt_ids, count, sequence_bias=bias)


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_a_chat_whole_and_streamed(openai, tiny, tokenizer):
    prompt_ids = chat_ids(tokenizer, HELLO)
    expected = tokenizer.decode(letters(tiny, prompt_ids, 12))
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello there"}]}]
    options = {"model": str(tiny), "max_completion_tokens": 12, "logit_bias": LETTERS, **GREEDY}

    def uncached(salt):
        return options | {"extra_body": options["extra_body"] | {"cache_salt": salt}}

    whole = openai.chat.completions.create(messages=HELLO, **uncached("a"))
    *chunks, last = openai.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **uncached("b")
    )

    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert choice.finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt_ids), 12)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("form", ["text", "ids", "texts", "lists of ids"])
def test_completions_take_every_form_of_prompt(openai, tiny, tokenizer, form):
    texts = ["the cat", "and a dog"][: 2 if form in ("texts", "lists of ids") else 1]
    ids = [tokenizer.encode(text) for text in texts]
    prompt = {"text": texts[0], "ids": ids[0], "texts": texts, "lists of ids": ids}[form]

    reply = openai.completions.create(model=str(tiny), prompt=prompt, logit_bias=LETTERS, **GREEDY)

    wholes = [tokenizer.decode(each[1:] + letters(tiny, each, 16)) for each in ids]
    assert [text + each.text for text, each in zip(texts, reply.choices, strict=True)] == wholes
    assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_scores_the_prompt_across_chunks(openai, tiny, max_tokens):
    prompt = random_prompt(150)
    ids = prompt + tiny.greedy(prompt, 3)[:max_tokens]
    expected = tiny.logits(ids).log_softmax(1)[:-1]

    reply = openai.completions.create(
        model=str(tiny), prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens, **GREEDY
    )

    scores = reply.choices[0].logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    own = expected.gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
    assert scores.token_logprobs[1:] == approx(own.tolist(), abs=1e-3)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == approx(expected.max(1).values.tolist(), abs=1e-3)
    assert reply.usage.completion_tokens == max_tokens


def test_echoed_offsets_point_into_the_text(openai, tiny):
    (choice,) = openai.completions.create(
        model=str(tiny), prompt="the cat", echo=True, logprobs=0, logit_bias=LETTERS
    ).choices

    placed = list(zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True))
    assert all(choice.text.startswith(token, offset) for offset, token in placed[2:])


def test_too_many_logprobs_for_one_body_must_be_streamed(openai, tiny, monkeypatch):
    monkeypatch.setattr("router.limits.MAX_UNSTREAMED_LOGPROBS", 100)
    with pytest.raises(BadRequestError, match="over 100 log-probabilities"):
        openai.completions.create(model=str(tiny), prompt=[5] * 50, echo=True, logprobs=2)


def test_logprobs_go_to_the_one_that_asked_with_an_entry_for_each_token(
    server, openai, tiny, tokenizer
):
    prompt_ids = chat_ids(tokenizer, HELLO)
    ids = tiny.greedy(prompt_ids, 8)
    expected = tiny.logits(prompt_ids + ids).log_softmax(1)[len(prompt_ids) - 1 : -1].topk(3).values

    with server.client.stream([5], max_tokens=2000, ignore_eos=True) as beside:
        next(beside)
        reply = openai.chat.completions.create(
            model=str(tiny), messages=HELLO, max_tokens=8, logprobs=True, top_logprobs=3, **GREEDY
        )
        assert next(beside).logprobs is None

    entries = reply.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == approx(expected[:, 0].tolist(), abs=1e-3)
    tops = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    assert torch.allclose(tops, expected, atol=1e-3)


def test_three_choices_differ_and_the_prompt_counts_once(openai, tiny):
    options = {"prompt": random_prompt(20), "n": 3, "seed": 1, "logit_bias": LETTERS}

    whole = openai.completions.create(model=str(tiny), **options)
    streamed = ["", "", ""]
    for chunk in openai.completions.create(model=str(tiny), stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text

    assert [choice.text for choice in whole.choices] == streamed
    assert len(set(streamed)) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (20, 48)


@pytest.mark.parametrize(
    "extra", [{"top_k": 1}, {"min_p": 1}, {"top_k": 1, "repetition_penalty": 1.7, "min_tokens": 9}]
)
def test_vllms_extras_reach_the_sampler(openai, tiny, extra):
    prompt = random_prompt(40)
    ids = tiny.greedy(prompt, 9, repetition_penalty=float(extra.get("repetition_penalty", 1)))
    expected = tiny.logits(prompt + ids).log_softmax(1)[range(39, 48), ids]

    reply = openai.completions.create(
        model=str(tiny), prompt=prompt, max_tokens=9, logprobs=0, extra_body=extra
    )

    assert reply.choices[0].logprobs.token_logprobs == approx(expected.tolist(), abs=1e-3)


def test_models_and_tokens(server, openai, tiny, tokenizer):
    assert [model.id for model in openai.models.list()] == [str(tiny)]
    assert openai.models.retrieve(str(tiny)).max_model_len == 2048

    def post(path, **body):
        return json.loads(server.http(path, body)[2])

    assert post("/tokenize", prompt="the é")["tokens"] == tokenizer.encode("the é")
    assert post("/tokenize", messages=HELLO)["tokens"] == chat_ids(tokenizer, HELLO)
    assert post("/detokenize", tokens=tokenizer.encode("the é")[1:]) == {"prompt": "the é"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": [5, -1]}, "token id -1"),
        ({"prompt": [[5], [320]]}, "token id 320"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"logit_bias": {"320": 1}}, "logit_bias has the token id 320"),
        ({"max_tokens": 2047, "stream": True}, "2 tokens plus max_tokens of 2047 .* 2048"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"max_tokens": 10**30}, "max_tokens is 10{30}. It must be"),
        ({"n": 257}, "n is 257.*256"),
        ({"best_of": 2}, "best_of=2 is not supported"),
        ({"suffix": "end"}, "suffix='end' is not supported"),
        ({"extra_body": {"typical_p": 0.5}}, "typical_p=0.5 is not supported"),
    ],
)
def test_a_bad_request_is_refused_before_its_stream_opens(openai, tiny, options, message):
    with pytest.raises(BadRequestError, match=message):
        openai.completions.create(**{"model": str(tiny), "prompt": [5, 6]} | options)


def test_an_image_is_refused_and_an_unknown_model_is_not_found(openai, tiny):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with pytest.raises(BadRequestError, match="takes no images"):
        openai.chat.completions.create(
            model=str(tiny), messages=[{"role": "user", "content": image}]
        )
    with pytest.raises(NotFoundError, match=f"This serves {tiny}") as raised:
        openai.chat.completions.create(model="other", messages=HELLO)
    assert raised.value.code == "model_not_found"


def test_a_full_queue_says_when_to_try_again_and_a_dropped_connection_frees_its_place(tiny):
    options = {"model": str(tiny), "prompt": random_prompt(100), "stream": True}
    with FixedSplit(tiny, kv_cache_tokens=160, max_queued=1) as cluster, cluster.openai() as openai:
        cluster.gates["prefill-0"].close()
        running, queued = (openai.completions.create(**options) for _ in range(2))
        with pytest.raises(RateLimitError, match="full at 1") as raised:
            openai.completions.create(**options)
        assert raised.value.response.headers["Retry-After"] == "1"
        queued.close()
        running.close()
        eventually(lambda: not cluster.dispatcher.queue and not cluster.dispatcher.active)
