"""The CPU kernels are accurate, and bit-identical however the work is divided."""

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.activations import ACT2FN

from phasesplit.core.activations import Activation
from phasesplit.engine.startup.kernel_check import check_kernels
from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.attention import MAX_SPLIT_SEGMENTS, SEGMENT_TOKENS
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.cpu.parallel.launch import Grid, encode
from phasesplit.kernels.cpu.parallel.thread_pool import ThreadPool
from phasesplit.kernels.cpu.products import linear
from phasesplit.model.config import read_config
from tests.support.models.checkpoints import random_prompt, write_checkpoint
from tests.support.models.configs import reshaped
from tests.support.models.forward import Forward

VARIANTS = {
    "float32": (torch.float32, False),
    "float16": (torch.float16, False),
    "bfloat16": (torch.bfloat16, False),
    "bf16 dot": (torch.bfloat16, True),
    "amx": (torch.bfloat16, True),
}
with_int8 = pytest.mark.parametrize("kernels", [*VARIANTS, "int8"], indirect=True)


@pytest.fixture(params=VARIANTS)
def kernels(request):
    if request.param == "int8":
        return CpuKernels(torch.bfloat16, quantized=True)
    dtype, bf16_dot = VARIANTS[request.param]
    if bf16_dot and not jit.HAS_BF16_DOT:
        pytest.skip("no AVX-512 bf16 on this processor; test_avx512.py emulates it")
    kernels = CpuKernels(dtype, bf16_dot, use_amx=request.param == "amx")
    if request.param == "amx" and not kernels.uses_amx:
        pytest.skip("no AMX on this processor")
    return kernels


@pytest.fixture(scope="module", params=[80, 128])
def checkpoint(request, tmp_path_factory):
    # Three query heads per KV head do not align with AMX's 16-row tiles, and these widths leave
    # partial tiles. Attention uses AMX only if the head size is a multiple of 64.
    shape = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 201}
    shape["head_dim"] = request.param
    folder = tmp_path_factory.mktemp("uneven")
    return write_checkpoint(folder, dtype=torch.bfloat16, initializer_range=0.1, **shape)


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 2), (64, 64), (112, 130), (37, 33)])
def test_products_of_small_integers_are_exact(kernels, outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-50, 50, (outputs, inputs), generator=generator)
    matrix = kernels.pack(weight.float(), None)
    for rows in (*range(8), 100):
        x = torch.randint(-50, 50, (rows, inputs), generator=generator)
        assert np.array_equal(kernels.linear(x.float().numpy(), matrix), x @ weight.T)


@with_int8
def test_logits_and_kv_are_bit_identical_in_any_batch_chunk_or_threads(kernels, checkpoint):
    forward = Forward(checkpoint, kernels)
    prompts = [random_prompt(length) for length in (131, 1, 16, 17, 47)]
    alone = [forward.run([prompt])[0] for prompt in prompts]
    # A chunk of one token is decoding.
    for chunk_tokens, threads in [(1000, 1), (1, 1), (2, 2), (7, 3), (16, 1), (50, 8), (1, 2)]:
        kernels.use_threads(threads)
        together = forward.run(prompts, chunk_tokens)
        for (logits, kv), (own_logits, own_kv) in zip(together, alone, strict=True):
            assert torch.equal(logits.view(torch.int32), own_logits.view(torch.int32))
            assert torch.equal(kv, own_kv)
            assert logits.isfinite().all()  # Every free slot holds NaN.


@pytest.mark.parametrize("window", [None, 40, 300])
def test_a_long_context_is_bit_identical_with_or_without_kv_splits(kernels, tmp_path, window):
    family = {"model_type": "mistral", "sliding_window": window, "head_dim": 64}
    checkpoint = write_checkpoint(tmp_path, dtype=torch.bfloat16, initializer_range=0.1, **family)
    forward = Forward(checkpoint, kernels)
    prompts = [random_prompt(length) for length in (3 * SEGMENT_TOKENS + 5, SEGMENT_TOKENS + 1)]
    forward.run([prompts[0][:3]])  # The next step is larger, so it must be recorded again.
    prefilled = forward.run(prompts)
    if kernels.dtype == torch.float32:
        expected = checkpoint.logits(prompts[0])
        torch.testing.assert_close(prefilled[0][0], expected, atol=2e-3, rtol=0)
    for chunk_tokens, threads in [(1, 1), (1, 2), (1, 3), (1, 8), (101, 3), (1000, 8)]:
        kernels.use_threads(threads)
        for actual, own in zip(forward.run(prompts, chunk_tokens), prefilled, strict=True):
            assert all(map(torch.equal, actual, own))


def test_contexts_beyond_the_limit_on_splits_match_the_reference(checkpoint):
    spans = ((7 * SEGMENT_TOKENS, 1),) * (MAX_SPLIT_SEGMENTS // 8 + 2)
    config = reshaped(read_config(checkpoint.folder), head_size=16)
    check_kernels(CpuKernels(torch.float32), config, spans)


def test_a_layer_is_reported_once_its_kv_is_stored_and_before_the_next(tiny):
    forward = Forward(tiny, CpuKernels(torch.float32))
    stored_layers = []

    def on_layer_stored(layer):
        forward.kernels.use_threads(1 + layer)
        has_kv = [np.isfinite(each.keys).any() for each in forward.cache.pages.values()]
        stored_layers.append((layer, sum(has_kv)))

    forward.run([random_prompt(20)], on_layer_stored=on_layer_stored)
    forward.run([random_prompt(1)], on_layer_stored=on_layer_stored)
    assert stored_layers == [(0, 1), (1, 2), (2, 3), (0, 3), (1, 3), (2, 3)]


def test_the_error_is_within_that_of_transformers_in_the_same_dtype(kernels, checkpoint):
    prompt = random_prompt(120)
    exact = checkpoint.logits(prompt)
    theirs = LlamaForCausalLM.from_pretrained(checkpoint.folder, dtype=kernels.dtype)
    with torch.no_grad():
        their_error = (theirs(torch.tensor([prompt])).logits[0].float() - exact).abs().mean()
    our_error = (Forward(checkpoint, kernels).logits(prompt) - exact).abs().mean()
    assert our_error <= max(1.5 * their_error, 1e-5)


@pytest.mark.parametrize("window", [1, 16, 21, 140])
def test_a_sliding_window_matches_the_reference(kernels, checkpoint, window):
    check_kernels(kernels, reshaped(read_config(checkpoint.folder), window=window))


@pytest.mark.parametrize("activation", Activation)
def test_an_activation_is_accurate_over_the_whole_range(activation):
    gate = torch.cat([torch.linspace(-40, 40, 10_001), torch.tensor([-1e30, -200, 200, 1e30])])
    gate_up = torch.cat([gate, torch.ones_like(gate)])[None].numpy()
    actual = CpuKernels(torch.float32).gate(gate_up, activation)[0]
    expected = ACT2FN[activation](gate.double())
    # In float64, 1 + tanh(x) itself loses its digits for very negative x.
    slack = 0 if activation is Activation.SILU else 1e-7
    np.testing.assert_allclose(actual[:-4], expected[:-4], rtol=1e-6, atol=slack)
    np.testing.assert_allclose(actual[-4:], expected[-4:], rtol=1e-6, atol=1e-4)


def test_rounding_to_bfloat16_matches_torch():
    ties = torch.tensor([0x3F808000, 0x3F818000], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.randn(1000, generator=torch.Generator().manual_seed(0)), ties])[None]
    rounded = np.empty(values.shape, np.uint16)
    arguments = (values.numpy(), values.shape[1], rounded, values.shape[1])
    ThreadPool().run(encode(linear.convert_rows, Grid(rounded, 1), arguments), 0)
    assert np.array_equal(rounded, values.bfloat16().view(torch.uint16))


def test_compiled_code_is_cached_on_disk(kernels):
    kernels.linear(np.ones((1, 2), np.float32), kernels.pack(torch.ones(16, 2), None))
    assert list(jit.CACHE_FOLDER.rglob("linear.multiply*.nbc"))
