"""Slicing and merging a quantized matrix equals doing the same to its dequantized values."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phasesplit.kernels.quantized_weight import (
    CodeType,
    QuantizedWeight,
    concat_rows,
    dequantize,
    scale_rows,
    select_columns,
    select_rows,
    split_into_experts,
)

quick = settings(max_examples=50)
INPUTS = st.shared(st.integers(1, 40))
EXPERTS = st.shared(st.sampled_from([(), (2,)]))
_CODES = {"int4": (-8, 8), "int8": (-128, 128), "fp4": (0, 16), "fp8": (-128, -1)}


@st.composite
def weights(draw, types=tuple(CodeType), reorders=True, experts=EXPERTS):
    """Scales and offsets are small integers, so that no sum or product is rounded."""
    code_type, group_size = draw(st.sampled_from(types)), draw(st.integers(1, 48))
    rows, inputs = (*draw(experts), draw(st.integers(1, 3))), draw(INPUTS)
    random = {"generator": torch.Generator().manual_seed(draw(st.integers(0, 2)))}
    order = torch.randperm(inputs, **random) if reorders and draw(st.booleans()) else None
    codes = torch.randint(*_CODES[code_type], (*rows, inputs), dtype=torch.int8, **random)
    scales, offsets = torch.randint(-9, 9, (2, *rows, -(-inputs // group_size)), **random).float()
    offsets = offsets if draw(st.booleans()) else None
    return QuantizedWeight(code_type, codes, scales, group_size, offsets, order)


def assert_holds(weight, expected):
    assert dequantize(weight).equal(expected)
    if isinstance(weight, QuantizedWeight):
        groups = -(-weight.shape[-1] // weight.group_size)
        assert weight.scales.shape == (*weight.shape[:-1], groups)


@quick
@given(weights(experts=st.just(())))
def test_a_weight_is_its_code_times_its_groups_scale_plus_its_offset(weight):
    expected = torch.empty(weight.shape)
    for row, column in itertools.product(*map(range, weight.shape)):
        value, group = int(weight.codes[row, column]), column // weight.group_size
        if weight.code_type in (CodeType.FP4, CodeType.FP8):
            bits, fraction_bits, bias = (4, 1, 1) if weight.code_type == CodeType.FP4 else (8, 3, 7)
            exponent, fraction = divmod(value % 2 ** (bits - 1), 2**fraction_bits)
            size = (bool(exponent) + fraction / 2**fraction_bits) * 2 ** (max(exponent, 1) - bias)
            value = -size if value >> bits - 1 else size
        offset = 0 if weight.offsets is None else weight.offsets[row, group]
        place = column if weight.input_order is None else weight.input_order[column]
        expected[row, place] = value * weight.scales[row, group] + offset
    assert_holds(weight, expected)


@quick
@given(weights(), st.data())
def test_selecting_rows(weight, data):
    outputs = weight.shape[-2]
    indices = st.lists(st.integers(0, outputs - 1), min_size=1).map(torch.tensor)
    rows = data.draw(st.slices(outputs).filter(lambda s: (s.step or 1) > 0) | indices)
    assert_holds(select_rows(weight, rows), weight.dequantize()[..., rows, :])


@quick
@given(weights(), st.data())
def test_selecting_columns(weight, data):
    start, stop = sorted(data.draw(st.integers(0, weight.shape[-1])) for _ in range(2))
    selected = select_columns(weight, range(start, stop))
    assert_holds(selected, weight.dequantize()[..., start:stop])
    assert isinstance(selected, QuantizedWeight) or weight.input_order is not None


@quick
@given(st.lists(weights() | weights().map(dequantize), min_size=1, max_size=3))
def test_merging_any_matrices(parts):
    assert_holds(concat_rows(parts), torch.cat([*map(dequantize, parts)], -2))


@quick
@given(st.lists(weights((CodeType.INT4, CodeType.INT8), reorders=False), min_size=2, max_size=3))
def test_merged_integer_formats_stay_quantized(parts):
    assert_holds(merged := concat_rows(parts), torch.cat([*map(dequantize, parts)], -2))
    is_int4 = all(part.code_type == CodeType.INT4 for part in parts)
    assert merged.code_type == (CodeType.INT4 if is_int4 else CodeType.INT8)


@quick
@given(weights(experts=st.just(())))
def test_stacking_experts_and_scaling_each(weight):
    factors = torch.tensor([2.0, -0.5])[:, None, None]
    experts = scale_rows(split_into_experts(concat_rows([weight, weight]), 2), factors)
    assert_holds(experts, weight.dequantize() * factors)
