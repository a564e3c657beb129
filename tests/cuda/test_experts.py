"""The Triton kernels for experts and sinks against the reference: on a GPU, or else interpreted."""

import pytest
import torch

from phasesplit.core.activations import ClampedSwiglu
from phasesplit.core.errors import StartupError
from phasesplit.engine.startup.kernel_check import check_kernels
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config
from tests.cuda.test_kernels import DEVICE, HAS_GPU, kernels_for
from tests.support.models.configs import CONFIGS, reshaped

GRANITE = read_config(CONFIGS / "granite-3.1-1b-a400m")
SMALL = reshaped(GRANITE, heads=2, kv_heads=1, hidden_size=100, intermediate_size=40, experts=5)
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if HAS_GPU else [])]
# (cached, new) tokens. The product has a short tile for few tokens, and a tall one for many.
FEW, MANY = ((300, 1), (3, 1), (0, 18)), ((0, 70),)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_few_tokens_with_gpt_osss_biases_clamp_and_sinks(dtype):
    features = {"bias": True, "activation": ClampedSwiglu(1.702, 7.0), "sinks": True}
    check_kernels(kernels_for(dtype), reshaped(SMALL, top_k=3, **features), FEW)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_an_expert_with_more_rows_than_a_tile(dtype):
    config = reshaped(SMALL, experts=2, top_k=2, renormalize=False)
    check_kernels(kernels_for(dtype), config, MANY)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_rows_choose_distinct_experts_that_exist():
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 5, [-inf] * 5, [0] * 5, [inf, nan, 1, -inf, inf]], device=DEVICE)
    for ids in kernels_for(torch.float32).route(logits, 5, True)[1].tolist():
        assert sorted(ids) == list(range(5))


@pytest.mark.parametrize(
    ("method", "break_arguments", "name"),
    [
        ("route", lambda logits, k, renormalize: (logits, k, not renormalize), "routing"),
        ("run_experts", lambda x, weights, ids, each: (x, weights, ids.flip(1), each), "experts"),
        ("attend", lambda *arguments: arguments[:-1], "attention"),
        ("gate", lambda x, activation: (x, ClampedSwiglu(activation.alpha, 8)), "activation"),
        ("scale_queries", lambda x, width, *rest: (x, width + 1, *rest), "query scale"),
    ],
    ids=["renormalized", "ranks swapped", "no sinks", "another limit", "a key scaled"],
)
def test_control_a_wrong_kernel_fails_the_check_by_name(method, break_arguments, name):
    kernels = ReferenceKernels(DEVICE, torch.float32)
    right = getattr(kernels, method)
    setattr(kernels, method, lambda *arguments: right(*break_arguments(*arguments)))
    config = reshaped(SMALL, top_k=2, sinks=True, activation=ClampedSwiglu(1.702, 7.0))
    with pytest.raises(StartupError, match=f"The {name} kernel is wrong"):
        check_kernels(kernels, config, FEW)
