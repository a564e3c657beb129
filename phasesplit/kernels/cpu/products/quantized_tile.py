"""The micro-kernel for quantized weights. It emits LLVM IR for one `BlockFormat`.

Within a block, integer codes give an exact integer sum. That sum is scaled and added to the output
in order of depth, so an output depends on neither the other rows nor the other columns.
"""

import os
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.primitives import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    WORDS,
    call,
    emit_widen,
    load_splat,
    load_vector,
    load_widened,
    prefetch,
    slice_vector,
    store_vector,
)
from phasesplit.kernels.cpu.products import byte_dot
from phasesplit.kernels.cpu.products.block_format import (
    DOUBLED_FP4,
    INPUT_EXTRA_WORDS,
    INPUT_SCALE,
    INPUT_START,
    INPUT_SUM,
    BlockFormat,
)
from phasesplit.kernels.cpu.tile import TILE_COLUMNS, TILE_PANELS
from phasesplit.kernels.quantized_weight import CodeType

TILE_ROWS = int(os.environ.get("Q_ROWS", 6))


def _panels_at_once(rows: int) -> int:
    if jit.HAS_AVX512:
        return 4 if rows <= int(os.environ.get("Q_WIDE", 6)) else 2
    return 2 if rows <= 2 else 1


@dataclass
class QuantizedProduct:
    """Emits sums += A B, over some blocks of one tile of weights.

    The fields from `sums` on are the call's arguments, as LLVM values.
    """

    builder: Any
    format: BlockFormat
    sums: Any
    """float32 [rows, TILE_COLUMNS]. They stay in memory, because accumulators fill the registers."""
    a: Any
    a_stride: Any
    rows: Any
    b: Any
    first_block: Any
    end_block: Any
    ahead: Any
    """Where to start prefetching."""
    ahead_stride: Any
    """The bytes by which prefetching advances for each vector of B that is read."""

    def emit(self) -> None:
        builder = self.builder
        self._ahead = cgutils.alloca_once_value(builder, self.ahead)
        blocks = self.first_block, self.end_block, I64(1)
        for rows in range(1, TILE_ROWS + 1):
            width = _panels_at_once(rows)
            with (
                builder.if_then(builder.icmp_signed("==", self.rows, I64(rows))),
                cgutils.for_range_slice(builder, *blocks) as (block, _),
                cgutils.for_range_slice(builder, I64(0), I64(TILE_PANELS), I64(width)) as (
                    panel,
                    _,
                ),
            ):
                self._block(block, rows, panel, width)

    def _block(self, block: Any, rows: int, first_panel: Any, width: int) -> None:
        builder, form = self.builder, self.format
        group, scale_bytes = (
            builder.lshr(block, I64(form.group_shift)),
            form.stored_scale_dtype.itemsize,
        )
        group_bytes = form.header_bytes + (form.block_bytes << form.group_shift)
        header = self._at(self.b, (group, group_bytes), (first_panel, LANES * scale_bytes))
        steps = form.block_size // form.depths_in_step
        step_bytes = form.block_bytes // steps
        codes = self._at(
            self.b,
            (builder.add(group, I64(1)), form.header_bytes),
            (block, form.block_bytes),
            (first_panel, step_bytes // TILE_PANELS),
        )
        inputs = [
            self._at(self.a, (self.a_stride, row), (block, form.input_words)) for row in range(rows)
        ]
        totals = [
            [cgutils.alloca_once_value(builder, start) for _ in range(width)]
            for start in map(self._start, inputs)
        ]
        with cgutils.for_range(builder, I64(steps)) as loop:
            self._step(loop.index, self._at(codes, (loop.index, step_bytes)), inputs, totals)

        stored = numba.from_dtype(form.stored_scale_dtype)
        columns = [
            [
                load_widened(
                    builder, self._at(header, (I64(first + panel * LANES), scale_bytes)), stored
                )
                for first in (0, TILE_COLUMNS * form.has_offsets)
            ]
            for panel in range(width)
        ]
        for row, own in enumerate(totals):
            factors = self._factors(inputs[row])
            for panel, (total, (scales, offsets)) in enumerate(zip(own, columns, strict=True)):
                index = I64(row * TILE_COLUMNS + panel * LANES)
                target = self._at(self.sums, (first_panel, LANES), (index, 1))
                old = load_vector(builder, target, F32)
                new = self._add_scaled(old, builder.load(total), scales, offsets, factors)
                store_vector(builder, new, target)

    def _start(self, inputs: Any) -> Any:
        return self._input_word(inputs, INPUT_START, I32)

    def _step(self, step: Any, codes: Any, inputs: list[Any], totals: list[list[Any]]) -> None:
        builder, form = self.builder, self.format
        parts, panels = 8 // form.code_bits, range(len(totals[0]))
        for _ in panels:
            self._prefetch()
        for part in range(parts):
            words = [
                load_vector(builder, self._at(codes, (I64(p), 4 * LANES)), I32) for p in panels
            ]
            columns = [self._unsigned(each, part) for each in words]
            for row, own in zip(inputs, totals, strict=True):
                factor = load_splat(builder, self._at(row, (step, parts), (I64(part), 1)), I32)
                for column, total in zip(columns, own, strict=True):
                    builder.store(form.dot.add(builder, builder.load(total), column, factor), total)

    def _prefetch(self) -> None:
        ahead = self.builder.load(self._ahead)
        if os.environ.get("Q_PF", "1") == "1":
            prefetch(self.builder, ahead)
        self.builder.store(self.builder.gep(ahead, [self.ahead_stride]), self._ahead)

    def _unsigned(self, words: Any, part: int) -> Any:
        """Return four depths of each word as bytes: the integers plus the format's zero point."""
        builder, form = self.builder, self.format
        if form.code_bits == 8:
            return words
        codes = builder.and_(builder.lshr(words, WORDS(4 * part)), WORDS(0x0F0F0F0F))
        if form.code_type == CodeType.INT4:
            return codes
        return byte_dot.look_up(builder, [form.zero_point + x for x in DOUBLED_FP4], codes)

    def _factors(self, inputs: Any) -> list[Any]:
        return [self._input_word(inputs, word, F32) for word in (INPUT_SCALE, INPUT_SUM)]

    def _add_scaled(
        self, old: Any, total: Any, scales: Any, offsets: Any, factors: list[Any]
    ) -> Any:
        new = self._multiply_add(
            self.format.dot.scaled(self.builder, total, scales), factors[0], old
        )
        return self._multiply_add(offsets, factors[1], new) if self.format.has_offsets else new

    def _input_word(self, inputs: Any, word: int, element: Any) -> Any:
        index = self.format.input_words - INPUT_EXTRA_WORDS + word
        return load_splat(self.builder, self._at(inputs, (I64(index), 1)), element)

    def _multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return call(self.builder, "llvm.fmuladd.v16f32", VECTOR, a, b, c)

    def _at(self, pointer: Any, *terms: tuple[Any, int]) -> Any:
        """Advance a pointer by each (index, stride)."""
        for index, stride in terms:
            pointer = self.builder.gep(pointer, [self.builder.mul(index, I64(stride))])
        return pointer


class Fp8Product(QuantizedProduct):
    """FP8 values are too far apart for int8, so they are widened, and multiply float32 inputs."""

    def _start(self, inputs: Any) -> Any:
        return VECTOR(None)

    def _step(self, step: Any, codes: Any, inputs: list[Any], totals: list[list[Any]]) -> None:
        builder, count = self.builder, LANES * len(totals[0])
        self._prefetch()
        stored, halves = (ir.VectorType(ir.IntType(bits), count) for bits in (8, 16))
        loaded = builder.load(builder.bitcast(codes, stored.as_pointer()), align=1, typ=stored)
        # With a zero after the sign, the bits are those of a float16 that is 256 times smaller.
        bits = builder.and_(builder.shl(builder.sext(loaded, halves), halves(7)), halves(~0x4000))
        columns = [
            emit_widen(builder, slice_vector(builder, bits, first, LANES), types.int16)
            for first in range(0, count, LANES)
        ]
        for row, own in zip(inputs, totals, strict=True):
            factor = load_splat(builder, self._at(row, (step, 1)), F32)
            for column, total in zip(columns, own, strict=True):
                builder.store(self._multiply_add(factor, column, builder.load(total)), total)

    def _factors(self, inputs: Any) -> list[Any]:
        return []

    def _add_scaled(
        self, old: Any, total: Any, scales: Any, offsets: Any, factors: list[Any]
    ) -> Any:
        return self._multiply_add(total, scales, old)


@jit.literal_intrinsic
def accumulate(
    typing: Any,
    format_name: Any,
    sums: Any,
    a: Any,
    a_stride: Any,
    rows: Any,
    b: Any,
    first_block: Any,
    end_block: Any,
    ahead: Any,
    ahead_stride: Any,
) -> Any:
    form = BlockFormat.from_name(format_name.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = QuantizedProduct if form.quantizes_inputs else Fp8Product
        kind(builder, form, *args[1:]).emit()

    size = types.int64
    return types.void(format_name, sums, a, size, size, b, size, size, ahead, size), emit
