"""The CPU's expert kernels: right in every dtype, batch-invariant, and sparse in what they read."""

import numpy as np
import pytest
import torch

from phasesplit.core.activations import Activation
from phasesplit.engine.startup.kernel_check import check_kernels
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.interface import Experts
from phasesplit.model.config import read_config
from tests.support.models.checkpoints import EXPERT_FAMILIES, random_prompt, write_checkpoint
from tests.support.models.configs import reshaped
from tests.support.models.forward import Forward

FORMATS = {
    "float32": lambda: CpuKernels(torch.float32),
    "bfloat16": lambda: CpuKernels(torch.bfloat16),
}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """It has the most features: biases, a clamped gate, sinks and windows."""
    return write_checkpoint(tmp_path_factory.mktemp("gpt-oss"), **EXPERT_FAMILIES["gpt_oss"])


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        {"experts": 1, "top_k": 1, "hidden_size": 44, "intermediate_size": 37},
        {"experts": 3, "top_k": 3, "renormalize": False, "bias": False},
        {"experts": 200, "top_k": 10, "hidden_size": 2880, "activation": Activation.SILU},
    ],
    ids=["one odd expert", "all chosen", "more items than tasks"],
)
def test_the_kernels_match_the_reference(gpt_oss, weights, shape):
    check_kernels(FORMATS[weights](), reshaped(read_config(gpt_oss.folder), window=0, **shape))


@pytest.mark.parametrize(
    ("weights", "quantization"), [("float32", None), ("bfloat16", None), ("bfloat16", "int4")]
)
def test_results_are_bit_identical_in_any_batch_chunk_and_threads(gpt_oss, weights, quantization):
    forward = Forward(gpt_oss, FORMATS[weights](), quantization=quantization)
    # The long prompt spans two attention segments, and both together need a second recording.
    prompts = [random_prompt(length) for length in (270, 9, 250)]
    ((logits, kv),) = forward.run(prompts[:1])
    for threads, chunk_tokens in ((1, 1), (3, 13), (2, 1000)):
        forward.kernels.use_threads(threads)
        other_logits, other_kv = forward.run(prompts, chunk_tokens)[0]
        assert torch.equal(other_logits, logits)
        assert torch.equal(other_kv, kv)


def test_experts_that_no_token_chose_do_not_reach_the_result():
    kernels, generator = CpuKernels(torch.float32), torch.Generator().manual_seed(0)
    gate_up, down = torch.randn(2, 4, 16, 16, generator=generator)
    x, down = torch.randn(2, 16, generator=generator), down[:, :, :8]
    gate_up[[0, 2]] = down[[0, 2]] = torch.nan
    matrices = (kernels.pack_experts(each, None) for each in (gate_up, down))
    weights, ids = np.float32([[1], [0.5]]), np.int32([[3], [1]])

    out = kernels.run_experts(x.numpy(), weights, ids, Experts(4, *matrices, Activation.SILU))

    for row, actual, (weight,), (expert,) in zip(x, out, weights, ids, strict=True):
        gate, up = (gate_up[expert] @ row).chunk(2)
        expected = down[expert] @ (gate * gate.sigmoid() * up) * float(weight)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_any_logits_choose_distinct_experts_that_exist():
    nan, inf = np.nan, np.inf
    logits = np.float32([[nan] * 5, [-inf] * 5, [0] * 5, [inf, nan, 1, -inf, inf]])
    for ids in CpuKernels(torch.float32).route(logits, 5, True)[1]:
        assert sorted(ids) == list(range(5))
