"""Products in 8 bits. Each run of 64 numbers in a row has its own scale, in weights and inputs.

One scale for a whole row of inputs would be lost to the few huge activations that most models
have. No scale depends on another row, so results are still the same bits in any batch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.jit import Floats, Ints, kernel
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
    prefetch,
)
from phasesplit.kernels.cpu.tile import STRIP_COLUMNS, Product

GROUP = 64
_QUADS = GROUP // 4
WEIGHT_WORDS = _QUADS + 1
"""A group of weights: its numbers, four to a word, and its scale."""
_INPUT_WORDS = _QUADS + 2
"""A group of inputs has one more word, which takes the weights' offset back out of the sum."""
_WEIGHT_OFFSET = 128
"""The instruction wants one side unsigned."""

Bytes = NDArray[np.uint8]


@kernel
def quantize(x: Floats) -> Ints:
    groups = x.size // GROUP
    out = np.empty((len(x), x.shape[1] // GROUP * _INPUT_WORDS), np.int32)
    bits, out_floats, out_bytes = x.view(np.int32), out.view(np.float32), out.view(np.int8)
    for group in range(groups):
        source, source_bits = at(x, group * GROUP), at(bits, group * GROUP)
        words, floats = at(out, group * _INPUT_WORDS), at(out_floats, group * _INPUT_WORDS)
        # Magnitudes compare as their bits do, and LLVM may reorder a search among integers.
        largest = np.int32(0)
        for index in range(GROUP):
            largest = max(largest, np.int32(source_bits[index] & 0x7FFFFFFF))
        words[_QUADS] = largest
        floats[_QUADS] = scale = max(floats[_QUADS], np.float32(1e-20)) / np.float32(127)
        target, total = at(out_bytes, 4 * group * _INPUT_WORDS), np.int32(0)
        inverse = np.float32(1) / scale
        for index in range(GROUP):
            number = np.int32(np.rint(source[index] * inverse))
            target[index] = number
            total = np.int32(total + number)
        words[_QUADS + 1] = -_WEIGHT_OFFSET * total
    return out


def as_strips(weight: Floats) -> Bytes:
    """Return [strips, the words of a row, a strip's outputs, 4]."""
    words = quantize(weight).view(np.uint8).reshape(len(weight), -1, _INPUT_WORDS, 4)
    words[:, :, :_QUADS] += _WEIGHT_OFFSET
    strips = words[:, :, :WEIGHT_WORDS].reshape(len(weight) // STRIP_COLUMNS, STRIP_COLUMNS, -1, 4)
    return strips.transpose(0, 2, 1, 3)


@kernel
def unpack_rows(row_ids: Ints, weights: Bytes, inputs: int) -> Floats:
    out = np.empty((len(row_ids), inputs), np.float32)
    scales = weights.view(np.float32)
    for index, row in enumerate(row_ids):
        strip, lane = divmod(row, STRIP_COLUMNS)
        for column in range(inputs):
            first_word = column // GROUP * WEIGHT_WORDS
            number = weights[strip, first_word + column % GROUP // 4, lane, column % 4]
            scale = scales[strip, first_word + _QUADS, lane, 0]
            out[index, column] = (np.int32(number) - _WEIGHT_OFFSET) * scale
    return out


def _emit_dot(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane the four products of its bytes."""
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
    """A turn of the loop is one group, summed exactly in integers and then scaled."""

    def _turns(self) -> Any:
        return self.builder.udiv(self.steps, I64(WEIGHT_WORDS))

    def _step(self, step: Any, panels: list[Any], sums: list[list[Any]]) -> None:
        builder = self.builder

        def inputs(row: int, word: Any, element: Any) -> Any:
            place = self._offset(step, I64(_INPUT_WORDS), word)
            return load_splat(builder, self._a(row, place), element)

        def columns(word: Any, element: Any) -> list[Any]:
            sources = [
                self._b(self._offset(step, I64(WEIGHT_WORDS), word), each) for each in panels
            ]
            for source in sources if self._prefetches(sums) else ():
                prefetch(builder, builder.gep(source, [self.onward]))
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
