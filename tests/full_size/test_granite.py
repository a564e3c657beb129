"""Granite 3.1 1B-A400M's real weights against transformers. It needs about 16 GB of memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from phasesplit.engine.settings import Dtype, Quantization
from phasesplit.model import source
from tests.model.test_real_model import QUESTIONS, TEXTS
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import Checkpoint

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def folder():
    source.fetch_weights(MODEL, located := source.locate(MODEL))
    return located


def test_chats_and_texts_give_transformers_tokens_through_the_split_in_float32(folder):
    real, tokenizer = Checkpoint(folder), AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[:4]]
    texts, options = [*TEXTS[1:4], TEXTS[-2] * 8], {"max_tokens": 16, "temperature": 0}
    with FixedSplit(real) as cluster, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(cluster.client.chat, chat, **options) for chat in chats]
        futures += [pool.submit(cluster.client.generate, text, **options) for text in texts]
        replies = [future.result() for future in futures]
    template = {"add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(chat, **template) for chat in chats]
    prompts += [tokenizer.encode(text) for text in texts]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.token_ids == real.greedy(prompt, 16, eos_token_id=tokenizer.eos_token_id)
        assert reply.route.kv_bytes > 0


@pytest.mark.parametrize("quantization", Quantization)
def test_it_holds_a_chat_in_bfloat16_and_quantized(folder, quantization):
    settings = {"dtype": Dtype.BFLOAT16, "quantization": quantization, "prefix_cache": True}
    turns = [
        ("My name is Ada. What is the capital of France? Answer in one sentence.", "Paris"),
        ("And of Italy?", "Rome"),
        ("What is my name?", "Ada"),
    ]
    messages = []
    with FixedSplit(Checkpoint(folder), **settings) as cluster:
        for question, answer in turns:
            messages.append({"role": "user", "content": question})
            reply = cluster.client.chat(messages, max_tokens=100, temperature=0)
            assert answer in reply.text
            assert reply.finish_reason == "stop"
            messages.append({"role": "assistant", "content": reply.text})
    assert reply.usage.cached_tokens > 0
