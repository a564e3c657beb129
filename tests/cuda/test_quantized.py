"""The kernels for quantized weights against the reference: on a GPU, or else interpreted."""

from dataclasses import replace

import pytest
import torch

from phasesplit.core.activations import Activation
from phasesplit.kernels.cuda import quantized_linear
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from phasesplit.kernels.interface import Experts
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight
from phasesplit.kernels.reference import ReferenceKernels
from tests.cuda.quantized import FORMS, error_of
from tests.cuda.test_kernels import DEVICE, HAS_GPU, kernels_for

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3}
if HAS_GPU:
    TOLERANCES[torch.bfloat16] = 1.5e-2
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def random(*shape):
    """Values that every dtype holds exactly."""
    return torch.randint(-64, 65, shape, generator=torch.Generator().manual_seed(1)) / 32


def ampere_kernels(dtype):
    """These order 4-bit codes differently from `kernels_for`, and have no FP8 tensor cores."""
    return CudaKernels(DEVICE, dtype, Gpu(capability=80))


@every_dtype
@pytest.mark.parametrize("form", FORMS)
def test_a_split_product_and_a_lookup(form, dtype):
    kernels, weight, bias = kernels_for(dtype), FORMS[form].random(70, 555), random(70)
    matrix, x, ids = kernels.pack(weight, bias), random(3, 555), torch.tensor([69, 0, 7, 7])
    actual = kernels.linear(x.to(DEVICE, dtype), matrix)
    assert error_of(actual, x @ weight.dequantize().T + bias) < TOLERANCES[dtype]
    rows = kernels.embed(ids.to(DEVICE, torch.int32), matrix)
    assert error_of(rows, weight.dequantize()[ids]) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", list(TOLERANCES)[1:], ids=str)
@pytest.mark.parametrize("form", FORMS if HAS_GPU else ["gptq", "fp8-rows"])
def test_every_method_twice_over(form, dtype, monkeypatch):
    monkeypatch.setattr(quantized_linear, "_SCRATCH_BYTES", 100_000)  # Two slices.
    kernels, weight, bias = ampere_kernels(dtype), FORMS[form].random(130, 520), random(130)
    matrix = kernels.pack(weight, bias)
    # A repeat shows whether the splits' counters were reset.
    for tokens in (16, 1, 65, 513):
        x = random(tokens, 520)
        actual = kernels.linear(x.to(DEVICE, dtype), matrix)
        assert error_of(actual, x @ weight.dequantize().T + bias) < TOLERANCES[dtype], tokens


@every_dtype
@pytest.mark.parametrize("code_type", CodeType)
def test_every_code_has_its_exact_value(code_type, dtype):
    form, kernels = FORMS["fp8-rows"]._replace(code_type=code_type), kernels_for(dtype)
    codes = form.random(1, 4000).codes.unique()[None]
    weight = QuantizedWeight(code_type, codes, torch.ones(1, 1), codes.shape[1])
    row = kernels.embed(torch.zeros(1, device=DEVICE).int(), kernels.pack(weight, None))
    assert codes.shape[1] in (16, 254, 256)
    assert row.tolist() == weight.dequantize().tolist()


@pytest.mark.parametrize(("outputs", "inputs"), [(0, 32), (8, 0)])
def test_an_empty_matrix_gives_its_bias(outputs, inputs):
    kernels, weight = kernels_for(torch.float32), FORMS["q4_0"].random(outputs, inputs)
    matrix = kernels.pack(weight, torch.ones(outputs))
    out = kernels.linear(torch.ones(2, inputs, device=DEVICE), matrix)
    assert out.tolist() == [[1] * outputs] * 2


@pytest.mark.parametrize("factor", [0, 1e-4])
def test_scales_below_float16s_range(factor):
    kernels, weight = kernels_for(torch.float16), FORMS["fp8-blocks"].random(16, 256)
    weight, x = replace(weight, scales=weight.scales * factor), random(2, 256) * 1024
    actual = kernels.linear(x.to(DEVICE).half(), kernels.pack(weight, None))
    expected = x @ weight.dequantize().T
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=2 * factor)


@pytest.mark.parametrize(("form", "bits"), [("q4_0", 4.5), ("gptq", 4.25), ("fp8-rows", 8)])
def test_a_matrix_takes_its_formats_bits_and_a_scale_for_each_row(form, bits):
    matrix = kernels_for(torch.float16).pack(FORMS[form].random(32, 1024), None)
    tensors = matrix.codes, matrix.scales, matrix.offsets, matrix.row_scales
    size_bytes = sum(each.untyped_storage().nbytes() for each in tensors if each is not None)
    assert size_bytes == 32 * (1024 * bits / 8 + 4)


@pytest.mark.parametrize("dtype", list(TOLERANCES)[1:], ids=str)
@pytest.mark.parametrize(
    ("tokens", "gate_up", "down"), [(5, "mxfp4", "gptq"), (66, "q6_k", None), (2, None, "fp8-rows")]
)
def test_experts_whose_matrices_have_different_forms(tokens, gate_up, down, dtype):
    def matrix(kernels, form, *shape):
        weight = FORMS[form].random(3, *shape) if form else random(3, *shape) / 16
        return kernels.pack_experts(weight, random(3, shape[0]))

    def run(kernels):
        x, logits = random(tokens, 136), torch.rand(tokens, 3, generator=torch.manual_seed(0))
        matrices = matrix(kernels, gate_up, 80, 136), matrix(kernels, down, 136, 40)
        routing = kernels.route(logits.to(kernels.device), 2, True)
        experts = Experts(3, *matrices, Activation.SILU)
        return kernels.run_experts(x.to(kernels.device, kernels.dtype), *routing, experts)

    expected = run(ReferenceKernels(torch.device("cpu"), torch.float32))
    assert error_of(run(kernels_for(dtype)), expected) < TOLERANCES[dtype]


@pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="it lacks FP8")
def test_the_fp8_product_gives_each_token_a_scale():
    dtype = torch.bfloat16 if HAS_GPU else torch.float16
    weight, bias = FORMS["fp8-rows"].random(48, 200), random(48) / 64
    x = random(5, 200) * torch.tensor([1, 1024, 1 / 64, 0, 1])[:, None]
    matrix = kernels_for(dtype).pack(weight, bias)
    actual = quantized_linear.multiply_in_fp8(x.to(DEVICE, dtype), matrix)
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-9) / 448
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales
    assert error_of(actual, rounded @ weight.dequantize().T + bias) < TOLERANCES[dtype]
