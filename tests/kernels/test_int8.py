"""`--quantization int8`: its arithmetic, its accuracy, and where it is refused."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import EngineSettings, KernelChoice, Quantization
from phasesplit.engine.startup.loading import load_engine
from phasesplit.kernels.cpu.backend import CpuKernels
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import random_prompt
from tests.support.models.forward import Forward

INT8 = {"quantization": Quantization.INT8}


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.bfloat16, quantized=True)


def rounded(matrix):
    """Quantize and dequantize: symmetric int8, with one scale per group of 64 numbers."""
    groups = functional.pad(matrix, (0, -matrix.shape[1] % 64)).view(len(matrix), -1, 64)
    step = groups.abs().amax(2, keepdim=True).clamp(1e-20) / 127
    return ((groups / step).round().double() * step).flatten(1)[:, : matrix.shape[1]]


def uneven(rows, columns, seed):
    """Random test data with many values at their group's limits, and no rounding ties."""
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randint(-200, 200, (rows, columns), generator=generator).clamp(-127, 127)
    numbers[:, ::64] = -127
    noise = (torch.rand(rows, columns, generator=generator) - 0.5) * 0.9 * (numbers.abs() < 127)
    scales = torch.rand(rows, columns, generator=generator)[:, torch.arange(columns) // 64]
    return (numbers + noise) * scales / 127


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 2), (64, 64), (1100, 192), (37, 131)])
def test_a_product_matches_that_of_the_rounded_matrices(kernels, outputs, inputs):
    weight, bias = uneven(outputs, inputs, 0), torch.arange(outputs) / 100
    matrix = kernels.pack(weight, bias)
    for rows in (*range(1, 8), 100):
        x = uneven(rows, inputs, rows)
        expected = rounded(x) @ rounded(weight).T + bias
        np.testing.assert_allclose(kernels.linear(x.numpy(), matrix), expected, atol=2e-5)


def test_embeddings_are_the_rounded_rows(kernels):
    table, ids = uneven(200, 131, 0), torch.tensor([199, 0, 64, 17], dtype=torch.int32)
    actual = kernels.embed(ids.numpy(), kernels.pack(table, None))
    np.testing.assert_allclose(actual, rounded(table)[ids], atol=1e-6)


def test_zeros_and_a_huge_activation_do_not_affect_other_groups(kernels):
    weight, x = uneven(64, 192, 0), uneven(1, 192, 1)
    x[0, :64], x[0, 64], weight[:, 64:128] = 0, 1e6, 0
    expected = rounded(x[:, 128:]) @ rounded(weight[:, 128:]).T
    actual = kernels.linear(x.numpy(), kernels.pack(weight, None))
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_a_split_server_returns_the_logprobs_of_the_int8_kernels(tiny):
    prompt = random_prompt(70)
    with FixedSplit(tiny, **INT8) as cluster:
        reply = cluster.client.generate(prompt, max_tokens=20, seed=1, logprobs=0)
    assert reply.route.kv_bytes > 0
    tokens, scores = prompt + reply.token_ids, [each.logprob for each in reply.logprobs]
    for quantized in (True, False):
        logits = Forward(tiny, CpuKernels(torch.float32, quantized=quantized)).logits(tokens)
        expected = logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(scores)), reply.token_ids]
        assert np.allclose(scores, expected, rtol=0, atol=1e-5) == quantized


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "cuda"}, "the device 'cuda'"),
        ({"device": "cpu", "kernels": KernelChoice.REFERENCE}, "--kernels reference"),
    ],
)
def test_int8_is_refused_without_the_cpu_kernels(tiny, settings, cause):
    with pytest.raises(StartupError, match=f"--quantization int8 runs only on .* has {cause}"):
        load_engine(str(tiny.folder), EngineSettings(**settings, **INT8))
