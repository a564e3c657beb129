"""Sends a chat with images, and compares its reply with transformers'."""

import pytest
from PIL import Image

from tests.support.models.vision import file_of

OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def asking(*content):
    parts = [file_of(each) if isinstance(each, Image.Image) else each for each in content]
    return [{"role": "user", "content": parts}]


def assert_matches(reply, model, *content):
    inputs = model.inputs(*content)
    token_ids, logprobs = model.greedy(inputs, len(reply.token_ids))
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.token_ids == token_ids
    assert [each.logprob for each in reply.logprobs] == pytest.approx(logprobs, abs=2e-3)


def chat(cluster, model, *content, **options):
    reply = cluster.client.chat(asking(*content), **OPTIONS, **options)
    assert_matches(reply, model, *content)
    return reply
