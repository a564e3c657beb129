"""The Triton kernels on an FP8 KV cache: on a GPU, or else interpreted."""

import pytest
import torch
import triton
import triton.language as tl

from phasesplit.kernels.cuda.fp8 import encode_fp8
from tests.cuda.test_kernels import DEVICE, HAS_GPU, kernels_for
from tests.support.models.fp8_kv import assert_attention_is_right, rounding_cases, to_fp8

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3}
if HAS_GPU:
    TOLERANCES[torch.bfloat16] = 1.5e-2


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("size", "window"), [(64, 0), (80, 30)])
def test_attention_reads_what_was_stored(dtype, size, window):
    spans = ((300, 1), (3, 1), (70, 9))
    assert_attention_is_right(kernels_for(dtype), spans, 2, 1, size, window, TOLERANCES[dtype])


@triton.jit
def encode(x, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, encode_fp8(tl.load(x + places)))


def test_values_round_as_in_torch_and_saturate():
    x = rounding_cases()
    out = torch.empty(len(x), dtype=torch.uint8, device=DEVICE)
    encode[(len(x) // 8192,)](x.to(DEVICE), out, 8192)
    assert torch.equal(out.cpu(), to_fp8(x).view(torch.uint8))
