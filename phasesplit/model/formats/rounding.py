"""Rounds a matrix to int8, int4 or FP8, with no calibration data.

Every sum has a fixed order, and nothing is fused, so all workers get the same codes on any
processor. Scales are rounded to bfloat16 before the codes are chosen, so they take two bytes.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from phasesplit.core.host.topology import usable_cores
from phasesplit.kernels.cpu.jit import STORED_AS, Floats, Stored, as_stored, kernel
from phasesplit.kernels.cpu.primitives import at, pointer_to, put, widen
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight

Codes = NDArray[np.int8]

_GROUP_SIZES = {CodeType.INT8: 64, CodeType.INT4: 32}
"""FP8 has one scale for each row, which is what a GPU's FP8 product takes."""
_LARGEST_CODES = {CodeType.INT8: 127, CodeType.INT4: 7}
_CANDIDATES = {
    CodeType.INT8: np.array([-127], np.float32),
    CodeType.INT4: np.array([-8, -7, -7.33, -7.67, -8.33, -8.67, -9, 7, 7.4], np.float32),
}
"""The codes, before rounding and clamping, to try for a group's weight of largest magnitude."""
_TASK_WEIGHTS = 1 << 18
_BATCH_GROUPS = 128
_SCRATCH_ROWS = 6
_LARGEST_FP8 = np.float32(448)
_TINY = np.float32(1e-20)


def quantize(weight: torch.Tensor, code_type: CodeType) -> QuantizedWeight:
    """Convert a few rows at a time, on every core, so that the matrix is never copied whole."""
    *experts, outputs, inputs = weight.shape
    group_size = _GROUP_SIZES.get(code_type, inputs)
    groups, task_rows = -(-inputs // group_size), max(1, _TASK_WEIGHTS // inputs)
    codes = torch.empty(*experts, outputs, groups * group_size, dtype=torch.int8)
    scales = torch.empty(*experts, outputs, groups, dtype=torch.bfloat16)

    def convert(index: tuple[int | slice, ...]) -> None:
        rows = weight[index].cpu()
        rows = rows if rows.dtype in STORED_AS else rows.float()
        if inputs % group_size:
            rows = functional.pad(rows, (0, -inputs % group_size))
        source = as_stored(rows.contiguous()).reshape(-1, group_size)
        targets = codes[index].numpy(), as_stored(scales[index])
        if code_type == CodeType.FP8:
            _round_to_fp8(source, *targets, np.empty(inputs, np.float32))
        else:
            scratch = np.empty((_SCRATCH_ROWS + group_size, _BATCH_GROUPS), np.float32)
            limits = _CANDIDATES[code_type], _LARGEST_CODES[code_type]
            _round_to_integers(source, *limits, *targets, scratch)

    row_parts = [slice(first, first + task_rows) for first in range(0, outputs, task_rows)]
    with ThreadPoolExecutor(usable_cores(), "quantize") as threads:
        list(threads.map(convert, product(*map(range, experts), row_parts)))
    return QuantizedWeight(code_type, codes[..., :inputs], scales.float(), group_size)


@kernel
def _round_to_integers(
    source: Stored,
    candidates: Floats,
    largest_code: int,
    codes: Codes,
    scales: Stored,
    scratch: Floats,
) -> None:
    """Each candidate gives codes, and their least-squares scale. Keep the one with least error.

    Groups are transposed in batches, so that each vector lane works on a group of its own.
    """
    groups, size = source.shape
    low, high = np.float32(-largest_code - 1), np.float32(largest_code)
    extreme, inverse = at(scratch, 0), at(scratch, _BATCH_GROUPS)
    dot, norm = at(scratch, 2 * _BATCH_GROUPS), at(scratch, 3 * _BATCH_GROUPS)
    best_gain, best_scale = at(scratch, 4 * _BATCH_GROUPS), at(scratch, 5 * _BATCH_GROUPS)
    values = at(scratch, _SCRATCH_ROWS * _BATCH_GROUPS)
    for first in range(0, groups, _BATCH_GROUPS):
        batch = range(min(_BATCH_GROUPS, groups - first))
        for group in batch:
            extreme[group], best_gain[group], best_scale[group] = _TINY, 0, 0
            own, column = at(source, (first + group) * size), at(values, group)
            for index in range(size):
                column[index * _BATCH_GROUPS] = widen(own[index])
        for index in range(size):
            row = at(values, index * _BATCH_GROUPS)
            for group in batch:
                is_larger = abs(row[group]) > abs(extreme[group])
                extreme[group] = row[group] if is_larger else extreme[group]

        for candidate in candidates:
            for group in batch:
                inverse[group], dot[group], norm[group] = candidate / extreme[group], 0, _TINY
            for index in range(size):
                row = at(values, index * _BATCH_GROUPS)
                for group in batch:
                    code = _nearest(row[group] * inverse[group], low, high)
                    dot[group] += row[group] * code
                    norm[group] += code * code
            for group in batch:
                scale = dot[group] / norm[group]
                is_better = scale * dot[group] > best_gain[group]  # The fall in squared error.
                best_gain[group] = scale * dot[group] if is_better else best_gain[group]
                best_scale[group] = scale if is_better else best_scale[group]

        for group in batch:
            put(at(scales, first), group, best_scale[group])
            scale = widen(at(scales, first)[group])
            factor = np.float32(1) / scale if scale else np.float32(0)
            own, target = at(source, (first + group) * size), at(codes, (first + group) * size)
            for index in range(size):
                target[index] = np.int32(_nearest(widen(own[index]) * factor, low, high))


@kernel
def _nearest(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    value = value if value > low else low
    code: np.float32 = np.rint(value if value < high else high)
    return code


@kernel
def _round_to_fp8(source: Stored, codes: Codes, scales: Stored, scratch: Floats) -> None:
    rows, size = source.shape
    values, bits = at(scratch, 0), pointer_to(np.int32, at(scratch, 0))
    for row in range(rows):
        own, target, largest = at(source, row * size), at(codes, row * size), np.int32(0)
        for index in range(size):
            values[index] = widen(own[index])
        for index in range(size):  # Magnitudes sort as their bits do, and integers vectorize.
            largest = max(largest, np.int32(bits[index] & 0x7FFFFFFF))
        bits[0] = largest
        put(at(scales, 0), row, max(values[0], _TINY) / _LARGEST_FP8)
        scale = widen(at(scales, 0)[row])
        for index in range(size):
            values[index] = widen(own[index]) / scale
        for index in range(size):
            # Round to even at three bits of mantissa, and change the exponent's bias from 127 to 7.
            magnitude = bits[index] & 0x7FFFFFFF
            normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3)
            subnormal = np.int32(np.rint(abs(values[index]) * np.float32(2**9)))
            code = subnormal if magnitude < 121 << 23 else min(normal, 0x7E)
            target[index] = code | (bits[index] >> 24 & 0x80)
