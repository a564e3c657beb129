"""Batch input whose right answers transformers can give."""

import json

from pytest import approx  # noqa: PT013

from tests.support.models.checkpoints import random_prompt

_PROMPTS = [random_prompt(10, seed) for seed in range(7)]


def request_lines(count):
    def line(index):
        body = {"prompt": _PROMPTS[index % 7], "max_tokens": 3, "temperature": 0, "logprobs": 0}
        record = {"custom_id": f"r{index}", "method": "POST", "url": "/v1/completions"}
        return json.dumps(record | {"body": body | {"ignore_eos": True}}) + "\n"

    return [line(index) for index in range(count)]


def assert_answered(records, checkpoint, count):
    expected = [
        checkpoint.logits(prompt + checkpoint.greedy(prompt, 2))[-3:]
        .log_softmax(1)
        .amax(1)
        .tolist()
        for prompt in _PROMPTS
    ]
    assert [record["custom_id"] for record in records] == [f"r{index}" for index in range(count)]
    for index, record in enumerate(records):
        (choice,) = record["response"]["body"]["choices"]
        assert choice["logprobs"]["token_logprobs"] == approx(expected[index % 7], abs=1e-3)
