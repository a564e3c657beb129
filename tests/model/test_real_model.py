"""SmolLM2-135M-Instruct against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model import source
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import REAL_MODEL, Checkpoint
from tests.support.models.forward import Forward

pytestmark = pytest.mark.slow

STORY = (
    "The lighthouse keeper climbed the stairs at dusk, as she had for thirty years, and found the "
    "lamp already lit. Nobody had come by boat that week, and the door had been bolted. "
)
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "Explain gravity to a child.",
    "Write a Python function that reverses a string.",
    "Translate 'good morning' into Spanish.",
    "List three emoji: 🦀 🎉",
    "Summarise this: " + STORY * 4,
    "Hi",
]
TEXTS = [
    "A",
    "1, 1, 2, 3, 5, 8,",
    "def quicksort(items):\n    ",
    '{"name": "Ada", "languages": [',
    "SELECT name FROM users WHERE",
    "Der schnelle braune Fuchs",
    "东京是日本的",
    "   \n\n\t",
    "Dear hiring manager,\n\n",
    "The mitochondria is",
    STORY,
    STORY * 15,
]


@pytest.fixture(scope="module")
def real():
    folder = source.locate(REAL_MODEL)
    source.fetch_weights(REAL_MODEL, folder)
    return Checkpoint(folder)


@pytest.fixture(scope="module")
def tokenizer(real):
    return AutoTokenizer.from_pretrained(real.folder)


def test_20_prompts_at_once_give_transformers_tokens_in_float32(real, tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with FixedSplit(real) as cluster, ThreadPoolExecutor(20) as pool:
        options = {"max_tokens": 20, "temperature": 0}
        futures = [pool.submit(cluster.client.chat, chat, **options) for chat in chats]
        futures += [pool.submit(cluster.client.generate, text, **options) for text in TEXTS]
        replies = [future.result() for future in futures]
    template = {"add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(chat, **template) for chat in chats]
    prompts += [tokenizer.encode(text) for text in TEXTS]
    assert len(prompts) == 20
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = real.greedy(prompt, 20, eos_token_id=2)
        assert reply.token_ids == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
        assert reply.route.prefill_worker != reply.route.decode_worker


def test_bfloat16_logits_are_within_one_and_a_half_times_transformers_error(real, tokenizer):
    prompt = tokenizer.encode(STORY + " ".join(QUESTIONS[:5] + TEXTS[:10]))
    exact = real.logits(prompt)
    theirs = LlamaForCausalLM.from_pretrained(real.folder, dtype=torch.bfloat16)
    with torch.no_grad():
        their_error = (theirs(torch.tensor([prompt])).logits[0].float() - exact).abs()
    for kernels in (
        CpuKernels(torch.bfloat16),
        ReferenceKernels(torch.device("cpu"), torch.bfloat16),
    ):
        our_error = (Forward(real, kernels).logits(prompt) - exact).abs()
        assert our_error.mean() <= 1.5 * their_error.mean()
        assert our_error.max() <= 1.5 * their_error.max()


def test_int8_keeps_transformers_likeliest_tokens_and_distribution(real, tokenizer):
    prompt = tokenizer.encode(STORY + " ".join(QUESTIONS[:5] + TEXTS[:10]))
    exact = real.logits(prompt).log_softmax(1)
    ours = Forward(real, CpuKernels(torch.bfloat16), quantization="int8").logits(prompt)
    ours = ours.log_softmax(1)
    # A divergence of 0.01 is 1% of perplexity on the model's own text.
    assert (exact.exp() * (exact - ours)).sum(1).mean() < 0.01
    assert (exact.argmax(1) == ours.argmax(1)).float().mean() > 0.9


def test_real_logits_and_kv_are_bit_identical_in_prefill_and_decode(real, tokenizer):
    forward = Forward(real, CpuKernels(torch.bfloat16))
    prompt = tokenizer.encode(STORY)
    (prefilled,) = forward.run([prompt])
    forward.kernels.use_threads(2)
    _, decoded = forward.run([prompt[::-1], prompt], chunk_tokens=1)
    assert all(map(torch.equal, prefilled, decoded))
