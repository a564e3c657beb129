"""What only a GPU can show. It needs neither Ray nor a download."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phasesplit import Client
from phasesplit.core.errors import StartupError
from phasesplit.core.events import Job, Token
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.execution.backends import choose_backend
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import inputs_of
from phasesplit.engine.settings import Dtype, EngineSettings, KernelChoice, LoadFormat
from phasesplit.engine.startup.loading import load_engine
from tests.cuda.quantized import FORMS, error_of
from tests.support.models.checkpoints import random_prompt, write_checkpoint
from tests.support.processes import Server

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

PROMPTS = [random_prompt(length) for length in (1, 15, 16, 17, 130, 700, 40)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # 700 tokens make 29 MB of KV, which goes in four stripes. Five layers take two graphs.
    shape = {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8}
    folder = tmp_path_factory.mktemp("gpu")
    return write_checkpoint(folder, initializer_range=0.1, num_hidden_layers=5, **shape)


def runner_for(model, dtype=Dtype.FLOAT32, **settings):
    settings = EngineSettings("cuda", dtype, kv_cache_tokens=4096, **settings)
    return load_engine(str(model), settings).runner


def generate(runner, sampling, before_launch=lambda: None):
    """Keep two steps in flight, and return each prompt's Sampled tokens."""
    scheduler, launched = Scheduler(256, 256, 16), []
    for attempt_id, prompt in enumerate(PROMPTS):
        scheduler.admit(Job(attempt_id, prompt, [], sampling))
    while scheduler.sequences:
        if step := scheduler.plan():
            before_launch()
            launched.append((step, runner.launch(inputs_of(step), lambda layer: None)))
        if len(launched) > bool(step):
            oldest, pending = launched.pop(0)
            scheduler.commit(oldest, pending.result(), 0.01)
    tokens = [event for event in scheduler.events if isinstance(event, Token)]
    return [[t.sampled for t in tokens if t.attempt_id == each] for each in range(len(PROMPTS))]


@pytest.mark.parametrize("kernels", KernelChoice)
def test_float32_tokens_are_transformers(model, kernels):
    replies = generate(runner_for(model, kernels=kernels), SamplingParams(20, temperature=0))
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert [token.token_id for token in reply] == model.greedy(prompt, 20)


@pytest.mark.parametrize(("dtype", "tolerance"), [(Dtype.FLOAT32, 1e-3), (Dtype.BFLOAT16, 0.3)])
def test_graphs_give_the_logprobs_of_eager_steps(model, dtype, tolerance):
    runner = runner_for(model, dtype)
    # The bias fixes the tokens, so that a rounding cannot send the two runs apart.
    forced = SamplingParams(20, temperature=0, logit_bias={7: 100}, logprobs=0)
    assert runner.graphs
    replayed = generate(runner, forced)
    runner.graphs = None
    eager = generate(runner, forced)
    for ours, expected in zip(replayed, eager, strict=True):
        expected = pytest.approx([token.logprob.logprob for token in expected], abs=tolerance)
        assert [token.logprob.logprob for token in ours] == expected


def test_launching_a_step_never_waits_for_the_device(model):
    runner = runner_for(model, Dtype.BFLOAT16)
    sampling = SamplingParams(9, 3, top_k=9, top_p=0.9, min_p=0.01, presence_penalty=1, logprobs=2)
    expected = generate(runner, sampling)
    torch.cuda.set_sync_debug_mode("error")
    try:
        # Delaying the device shows up any buffer that the host reuses too early.
        assert generate(runner, sampling, lambda: torch.cuda._sleep(10**7)) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_too_little_memory_is_named():
    settings = EngineSettings("cuda", load_format=LoadFormat.DUMMY, memory_share=0.02)
    with pytest.raises(StartupError, match="Too little memory on cuda"):
        load_engine("configs/llama-3.2-1b", settings)


def test_requests_split_between_two_processes_on_one_card(model):
    worker = ("worker", model, "--port", 0, "--device", "cuda", "--dtype", "float32")
    shared = ("--memory-share", 0.4, "--step-tokens", 256)
    with Server(*worker, *shared) as prefill, Server(*worker, *shared) as decode:
        pools = ("--prefill", prefill.address, "--decode", decode.address)
        with (
            Server("router", model, "--port", 0, *pools) as router,
            Client(router.address) as client,
        ):
            options = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
            with ThreadPoolExecutor(len(PROMPTS)) as pool:
                replies = list(pool.map(lambda prompt: client.generate(prompt, **options), PROMPTS))
    assert [reply.token_ids for reply in replies] == [model.greedy(each, 20) for each in PROMPTS]
    assert all(reply.route.kv_bytes and not reply.route.recoveries for reply in replies)


@pytest.mark.parametrize("form", FORMS)
def test_a_graph_replays_a_full_size_quantized_product_on_new_inputs(form):
    kernels = choose_backend(EngineSettings("cuda"), torch.bfloat16, 128).kernels
    weight = FORMS[form].random(4096, 4096)
    matrix, dequantized = kernels.pack(weight, None), weight.dequantize().cuda()
    for tokens in (1, 64, 300, 600):
        x = torch.zeros(tokens, 4096, dtype=torch.bfloat16, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = kernels.linear(x, matrix)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(out, kernels.linear(x, matrix))
        # On FP8 tensor cores, activations keep three bits of mantissa.
        limit = 4e-2 if form == "fp8-rows" else 1.5e-2
        assert error_of(out, (x.float() @ dequantized.T).cpu()) < limit, tokens
