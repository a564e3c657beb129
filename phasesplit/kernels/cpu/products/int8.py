"""int8 matrix products (W8A8), with one scale per group of 64 numbers in weights and inputs.

Most models have a few huge activations, which would ruin a single scale for the whole row. No scale
depends on another row, so results stay batch-invariant.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.jit import Floats, Ints, kernel
from phasesplit.kernels.cpu.parallel.launch import Task
from phasesplit.kernels.cpu.primitives import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    WORDS,
    at,
    call,
    load_splat,
    load_vector,
    pointer_to,
    prefetch,
)
from phasesplit.kernels.cpu.tile import STRIP_COLUMNS, Product

GROUP = 64
_QUADS = GROUP // 4
WEIGHT_WORDS = _QUADS + 1
"""The 32-bit words in a group of weights: 16 words of four numbers each, and the scale."""
_INPUT_WORDS = _QUADS + 2
"""A group of inputs also stores -_WEIGHT_OFFSET * sum(inputs), to cancel the weights' offset."""
_WEIGHT_OFFSET = 128
"""Added to each weight, because VNNI multiplies unsigned bytes by signed ones."""

Bytes = NDArray[np.uint8]


def quantized_words(padded_width: int) -> int:
    return padded_width // GROUP * _INPUT_WORDS


def quantize_rows(task: Task, x: Floats, width: int, out: Ints) -> None:
    """Quantize a product's inputs. `width` is a whole number of groups."""
    groups = width // GROUP
    _quantize(x, task.first_row * groups, task.end_row * groups, out)


@kernel
def _quantize(x: Floats, first_group: int, end_group: int, out: Ints) -> None:
    for group in range(first_group, end_group):
        source, words = at(x, group * GROUP), at(out, group * _INPUT_WORDS)
        source_bits, floats = pointer_to(np.int32, source), pointer_to(np.float32, words)
        # Find the largest magnitude on the bits, which sort the same way. LLVM vectorizes an
        # integer maximum, but not a float one.
        largest = np.int32(0)
        for index in range(GROUP):
            largest = max(largest, np.int32(source_bits[index] & 0x7FFFFFFF))
        words[_QUADS] = largest
        floats[_QUADS] = scale = max(floats[_QUADS], np.float32(1e-20)) / np.float32(127)
        target, total = pointer_to(np.int8, words), np.int32(0)
        inverse = np.float32(1) / scale
        for index in range(GROUP):
            number = np.int32(np.rint(source[index] * inverse))
            target[index] = number
            total = np.int32(total + number)
        words[_QUADS + 1] = -_WEIGHT_OFFSET * total


def as_strips(weight: Floats) -> Bytes:
    """Quantize weights, and return them as [strips, words per row, outputs per strip, 4]."""
    quantized = np.empty((len(weight), quantized_words(weight.shape[1])), np.int32)
    _quantize(weight, 0, weight.size // GROUP, quantized)
    words = quantized.view(np.uint8).reshape(len(weight), -1, _INPUT_WORDS, 4)
    words[:, :, :_QUADS] += _WEIGHT_OFFSET
    strips = words[:, :, :WEIGHT_WORDS].reshape(len(weight) // STRIP_COLUMNS, STRIP_COLUMNS, -1, 4)
    return strips.transpose(0, 2, 1, 3)


def unpack_rows(
    task: Task, row_ids: Ints, weights: Bytes, steps: int, out: Floats, inputs: int
) -> None:
    """Dequantize rows of the original matrix, for the embedding lookup."""
    scales = pointer_to(np.float32, weights)
    for index in range(task.first_row, task.end_row):
        strip, lane = divmod(row_ids[index], STRIP_COLUMNS)
        for column in range(inputs):
            first_step = strip * steps + column // GROUP * WEIGHT_WORDS
            word = (first_step + column % GROUP // 4) * STRIP_COLUMNS + lane
            number = np.int32(weights[4 * word + column % 4]) - _WEIGHT_OFFSET
            scale = scales[(first_step + _QUADS) * STRIP_COLUMNS + lane]
            out[index * inputs + column] = number * scale


def _emit_dot(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Emit `vpdpbusd` or its equivalent: add the dot product of four bytes to each lane."""
    if jit.HAS_INT8_DOT:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, total, unsigned, signed)
    # LLVM knows this pattern as a multiply-add of 16-bit pairs.
    halves, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(I32, 2 * LANES)
    a, b, eight = builder.bitcast(unsigned, halves), builder.bitcast(signed, halves), halves(8)
    for left, right in ((builder.shl(a, eight), builder.shl(b, eight)), (a, b)):
        factors = builder.lshr(left, eight), builder.ashr(right, eight)
        products = builder.mul(*(builder.sext(factor, wide) for factor in factors))
        even, odd = (
            builder.shuffle_vector(products, products, WORDS(list(range(first, 2 * LANES, 2))))
            for first in (0, 1)
        )
        total = builder.add(total, builder.add(even, odd))
    return total


class Int8Product(Product):
    """Each loop iteration handles one group: an exact integer sum, which is then scaled."""

    def _iterations(self) -> Any:
        return self.builder.udiv(self.steps, I64(WEIGHT_WORDS))

    def _step(self, step: Any, panels: list[Any], sums: list[list[Any]]) -> None:
        builder = self.builder

        def inputs(row: int, word: Any, element: Any) -> Any:
            offset = self._offset(step, I64(_INPUT_WORDS), word)
            return load_splat(builder, self._a(row, offset), element)

        def columns(word: Any, element: Any) -> list[Any]:
            sources = [
                self._b(self._offset(step, I64(WEIGHT_WORDS), word), each) for each in panels
            ]
            for source in sources if self._prefetches(sums) else ():
                prefetch(builder, builder.gep(source, [self.lookahead]))
            return [load_vector(builder, source, element) for source in sources]

        starts = [inputs(row, I64(_QUADS + 1), I32) for row in range(len(sums))]
        exact = [[cgutils.alloca_once_value(builder, start) for _ in panels] for start in starts]
        with cgutils.for_range(builder, I64(_QUADS)) as quad:
            numbers = columns(quad.index, I32)
            for row, exact_row in enumerate(exact):
                factor = inputs(row, quad.index, I32)
                for column, total in zip(numbers, exact_row, strict=True):
                    builder.store(_emit_dot(builder, builder.load(total), column, factor), total)
        scales = columns(I64(_QUADS), F32)
        for row, (sum_row, exact_row) in enumerate(zip(sums, exact, strict=True)):
            row_scale = inputs(row, I64(_QUADS), F32)
            for scale, total, part in zip(scales, sum_row, exact_row, strict=True):
                scaled = builder.fmul(builder.sitofp(builder.load(part), VECTOR), scale)
                old = builder.load(total)
                new = call(builder, "llvm.fmuladd.v16f32", VECTOR, scaled, row_scale, old)
                builder.store(new, total)
