"""The CPU's products of quantized matrices, against float64 arithmetic on the same values."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phasesplit.core.activations import Activation
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.interface import Experts
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight, select_rows

CODE_RANGES = {"int4": (-8, 8), "int8": (-128, 128), "fp4": (0, 16), "fp8": (-128, 128)}
WHOLE_ROW = 10**6
# (code type, group size, dtype of the scales, has offsets, bits per weight). Each is compiled.
FORMATS = {
    "Q4_0": ("int4", 32, torch.float16, False, 4.5),
    "AWQ": ("int4", 128, torch.float32, True, 4.5),
    "int8": ("int8", 64, torch.bfloat16, False, 8.25),
    "Q6_K": ("int8", 16, torch.float32, False, 10),
    "MXFP4": ("fp4", 32, torch.bfloat16, False, 4.5),
    "FP8 by channel": ("fp8", WHOLE_ROW, torch.float32, False, 8 + 32 / 1024),
}
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.float32)


def random_weight(name, *shape, group_size=None):
    code_type, usual_size, dtype, has_offsets, _ = FORMATS[name]
    size, generator = min(group_size or usual_size, shape[-1]), torch.Generator().manual_seed(0)
    codes = torch.randint(*CODE_RANGES[code_type], shape, generator=generator, dtype=torch.int8)
    if code_type == "fp8":
        codes[codes & 127 == 127] = 0  # These are NaN.
    scales, offsets = torch.randn(2, *shape[:-1], -(-shape[-1] // size), generator=generator)
    # float16 cannot hold the small bfloat16 scales.
    scales = (scales * (1e-7 if dtype == torch.bfloat16 else 0.1)).to(dtype).float()
    return QuantizedWeight(
        CodeType(code_type), codes, scales, size, offsets if has_offsets else None
    )


def random_inputs(rows, width):
    """Return inputs, and what they round to in int8 blocks of 16, 32 or 64. There are no ties."""
    generator = torch.Generator().manual_seed(rows)
    codes = torch.randint(-200, 200, (rows, width), generator=generator).clamp(-127, 127)
    codes[:, ::16] = -127
    noise = (torch.rand(rows, width, generator=generator) - 0.5) * 0.9 * (codes.abs() < 127)
    scales = torch.rand(rows, width, generator=generator)[:, torch.arange(width) // 64] / 127
    return (codes + noise) * scales, codes * scales


def assert_product(actual, x, weight, bias=0):
    x, weight = x.double(), weight.dequantize().double()
    errors = (torch.from_numpy(actual) - (x @ weight.T + bias)).abs()
    assert (errors <= 2e-6 * (x.abs() @ weight.abs().T + bias)).all()


@each_format
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 256), (600, 192), (37, 1411)])
def test_a_product_matches_that_of_the_rounded_inputs(kernels, name, outputs, inputs):
    weight = random_weight(name, outputs, inputs)
    for bias in (None, torch.arange(outputs) * weight.scales.abs().mean()):
        matrix = kernels.pack(weight, bias)
        for rows in (*range(1, 14), 100):
            x, rounded = random_inputs(rows, inputs)
            seen = x if weight.code_type == CodeType.FP8 else rounded
            actual = kernels.linear(x.numpy(), matrix)
            assert_product(actual, seen, weight, 0 if bias is None else bias)


@each_format
def test_the_largest_codes_do_not_overflow_when_rounded_inputs_are_largest_too(kernels, name):
    weight = random_weight(name, 2, 256)
    extremes = {"fp4": (7, 15), "fp8": (126, -2), "int4": (7, -8), "int8": (127, -128)}
    weight.codes[:] = torch.tensor(extremes[weight.code_type])[:, None]
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert_product(kernels.linear(x.numpy(), kernels.pack(weight, None)), x, weight)


@each_format
def test_a_result_is_bit_identical_whatever_the_other_rows_and_outputs(kernels, name):
    weight, x = random_weight(name, 150, 1411), torch.randn(110, 1411).numpy()
    whole = kernels.linear(x, kernels.pack(weight, None))
    part = kernels.pack(select_rows(weight, slice(37, 120)), None)
    for first, end in ((0, 1), (3, 5), (5, 21), (1, 110)):
        assert np.array_equal(kernels.linear(x[first:end], part), whole[first:end, 37:120])


def test_a_result_does_not_depend_on_the_dtype_that_other_outputs_scales_need(kernels):
    weight, x = random_weight("Q4_0", 8, 128), torch.randn(3, 128).numpy()
    weight.scales[7] *= 1.001
    whole, part = (kernels.pack(each, None) for each in (weight, select_rows(weight, slice(7))))
    assert whole.format.scale_dtype != part.format.scale_dtype
    assert np.array_equal(kernels.linear(x, part), kernels.linear(x, whole)[:, :7])


@each_format
def test_embeddings_are_the_dequantized_rows(kernels, name):
    table, ids = random_weight(name, 200, 331), torch.tensor([199, 0, 64, 17], dtype=torch.int32)
    actual = kernels.embed(ids.numpy(), kernels.pack(table, None))
    rounding = 0 if FORMATS[name][2] != torch.float32 else 1e-6  # A scale loses two of its 24 bits.
    np.testing.assert_allclose(actual, table.dequantize()[ids], rtol=rounding, atol=2 * rounding)


@each_format
def test_a_matrix_is_stored_at_its_own_size(kernels, name):
    matrix = kernels.pack(random_weight(name, 2048, 1024), None)
    assert 8 * matrix.strips.nbytes / (2048 * 1024) == pytest.approx(FORMATS[name][-1], abs=0.02)


def test_inputs_may_be_in_activation_order(kernels):
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0))
    weight = replace(random_weight("Q4_0", 70, 200), input_order=order)
    matrix, ids = kernels.pack(weight, None), np.array([69, 3], np.int32)
    x, rounded = (each[:, order.argsort()].contiguous() for each in random_inputs(9, 200))
    assert_product(kernels.linear(x.numpy(), matrix), rounded, weight)
    assert np.array_equal(kernels.embed(ids, matrix), weight.dequantize()[ids])


@pytest.mark.parametrize(("group_size", "stays_quantized"), [(96, True), (20, False)])
def test_other_group_sizes_are_divided_or_dequantized(kernels, group_size, stays_quantized):
    weight, (_, x) = random_weight("Q4_0", 70, 300, group_size=group_size), random_inputs(3, 300)
    matrix = kernels.pack(weight, None)
    assert_product(kernels.linear(x.numpy(), matrix), x, weight)
    assert bool(matrix.format) == stays_quantized


def test_a_matrix_may_have_no_outputs(kernels):
    matrix = kernels.pack(select_rows(random_weight("Q4_0", 8, 64), slice(0)), None)
    assert kernels.linear(np.ones((3, 64), np.float32), matrix).shape == (3, 0)


def test_zeros_and_a_huge_activation_do_not_affect_other_blocks(kernels):
    weight, (x, rounded) = random_weight("int8", 64, 192), random_inputs(1, 192)
    x[0, :64], x[0, 64], weight.codes[:, 64:128], rounded[0, :128] = 0, 1e6, 0, 0
    assert_product(kernels.linear(x.numpy(), kernels.pack(weight, None)), rounded, weight)


def test_a_nan_input_reaches_every_output_of_its_row_alone(kernels):
    x, _ = random_inputs(2, 128)
    x[0, 77] = torch.nan
    out = kernels.linear(x.numpy(), kernels.pack(random_weight("Q4_0", 20, 128), None))
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()


def test_experts_of_mixed_formats_equal_their_own_dense_products(kernels):
    gate_up, down = random_weight("AWQ", 3, 140, 200), random_weight("FP8 by channel", 3, 200, 70)
    bias, x = torch.randn(3, 140), random_inputs(250, 200)[0].numpy()
    ids = (np.arange(250, dtype=np.int32) % 5 // 4 * 2)[
        :, None
    ]  # Expert 0 has several tasks' rows.
    packed = kernels.pack_experts(gate_up, bias), kernels.pack_experts(down, None)
    shares = np.ones((250, 1), np.float32)
    actual = kernels.run_experts(x, shares, ids, Experts(3, *packed, Activation.SILU))
    for expert in (0, 2):
        first, second = (each.map(lambda part, own=expert: part[own]) for each in (gate_up, down))
        hidden = kernels.gate(kernels.linear(x, kernels.pack(first, bias[expert])), Activation.SILU)
        expected, chosen = kernels.linear(hidden, kernels.pack(second, None)), ids[:, 0] == expert
        assert np.array_equal(actual[chosen], expected[chosen])
