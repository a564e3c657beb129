"""The FP8 KV cache on the CPU kernels and the reference."""

import pytest
import torch

from phasesplit.core.errors import StartupError
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec
from phasesplit.engine.startup.kernel_check import check_kernels
from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config
from tests.support.models.checkpoints import random_prompt, write_checkpoint
from tests.support.models.forward import Forward
from tests.support.models.fp8_kv import (
    assert_attention_is_right,
    random_step,
    rounding_cases,
    run_attention,
    to_fp8,
)

# (cached, new) tokens: decoding with one segment and with two, and prefill with few rows and many.
SPANS = ((16, 1), (278, 1), (0, 3), (234, 61))


@pytest.fixture(params=["float32", "bf16 dot", "amx"])
def kernels(request):
    """With FP8 KV, attention's code depends on the dtype only through these instructions."""
    if request.param == "float32":
        return CpuKernels(torch.float32)
    if not jit.HAS_BF16_DOT:
        pytest.skip("no AVX-512 bf16 on this processor; test_avx512.py emulates it")
    kernels = CpuKernels(torch.bfloat16, use_amx=request.param == "amx")
    if request.param == "amx" and not kernels.uses_amx:
        pytest.skip("no AMX on this processor")
    return kernels


@pytest.mark.parametrize(("size", "window"), [(64, 0), (128, 40), (20, 0)])
def test_attention_reads_what_was_stored(kernels, size, window):
    # AMX rounds the softmax's weights to bfloat16.
    assert_attention_is_right(
        kernels, SPANS, 6, 2, size, window, 1e-2 if kernels.uses_amx else 1e-5
    )


@pytest.mark.parametrize("window", [0, 40])
def test_the_reference_reads_what_was_stored(window):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    assert_attention_is_right(reference, SPANS, 6, 2, 20, window, 1e-5)


def test_values_round_as_in_torch_and_saturate():
    values = rounding_cases().view(-1, 512)
    qkv = torch.cat([torch.zeros(len(values), 1024), values], dim=1)
    contexts = [(to_fp8(torch.empty(0, 2, 1, 512)), len(values))]
    _, [stored] = run_attention(CpuKernels(torch.float32), contexts, qkv, 1)
    assert torch.equal(stored[:, 1, 0].view(torch.uint8), to_fp8(values).view(torch.uint8))
    assert stored.float().isfinite().all()


def test_each_head_gives_the_same_bits_on_a_rank_of_its_own(kernels):
    contexts, qkv = random_step(SPANS, 4, 2, 64)
    together, _ = run_attention(kernels, contexts, qkv, 4)
    for head in range(2):
        own_contexts = [(cached[:, :, head : head + 1], new) for cached, new in contexts]
        own_qkv = qkv.view(len(qkv), 8, 64)[:, [2 * head, 2 * head + 1, 4 + head, 6 + head]]
        alone, _ = run_attention(kernels, own_contexts, own_qkv.flatten(1), 2)
        assert torch.equal(alone, together.chunk(2, dim=1)[head])


@pytest.mark.parametrize("window", [None, 40])
def test_logits_and_kv_are_bit_identical_in_any_batch_chunk_or_threads(kernels, tmp_path, window):
    family = {"model_type": "mistral", "sliding_window": window, "head_dim": 64}
    forward = Forward(write_checkpoint(tmp_path, **family), kernels, kv_value_bytes=1)
    prompts = [random_prompt(length) for length in (270, 1, 17)]
    alone = [forward.run([prompt])[0] for prompt in prompts]
    for chunk_tokens, threads in [(1, 2), (7, 1), (50, 3)]:
        kernels.use_threads(threads)
        for actual, own in zip(forward.run(prompts, chunk_tokens), alone, strict=True):
            assert all(map(torch.equal, actual, own))


def test_the_start_up_check_covers_fp8(kernels, tiny, monkeypatch):
    config = read_config(tiny.folder)
    check_kernels(kernels, config, fp8_kv=True)
    monkeypatch.setattr("phasesplit.kernels.reference.decode_fp8", lambda x, dtype: x.to(dtype))
    with pytest.raises(StartupError, match="The attention kernel is wrong"):
        check_kernels(kernels, config, fp8_kv=True)


def test_a_head_that_is_not_whole_words_is_refused():
    with pytest.raises(StartupError, match="multiples of 4, and this model has 10"):
        CpuKernels(torch.float32).new_cache(KvLayout([KvSpec(1, 10)], 1), 1)
