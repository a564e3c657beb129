"""The micro-kernel for quantized weights. It emits LLVM IR for one `BlockFormat`.

Within a block, integer codes give an exact integer sum. That sum is scaled and added to the output
in order of depth, so an output depends on neither the other rows nor the other columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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
    forget_loads,
    load_splat,
    load_vector,
    load_widened,
    prefetch,
    store_vector,
)
from phasesplit.kernels.cpu.products import byte_dot
from phasesplit.kernels.cpu.products.block_format import (
    DOUBLED_FP4,
    INPUT_EXTRA_WORDS,
    INPUT_SCALE,
    INPUT_START,
    INPUT_SUM,
    LINE_BYTES,
    STREAM_SETS,
    BlockFormat,
)
from phasesplit.kernels.cpu.products.byte_dot import BYTES
from phasesplit.kernels.cpu.tile import TILE_COLUMNS, TILE_PANELS, panels_at_once
from phasesplit.kernels.quantized_weight import CodeType

TILE_ROWS = 6 if jit.HAS_AVX512 else 5
"""With AVX2, a sixth row would leave too few registers to unpack the weights."""
MEMORY_BOUND_ROWS = 3
"""For so few rows, the hardware prefetcher alone is faster."""
_HEADER_PREFETCH_DISTANCE_BYTES = 1024


def _opaque(builder: Any, count: int) -> Any:
    """Hide a loop's length. LLVM would unroll it, and its new order would spill accumulators."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [I64(count)], side_effect=False)


@dataclass
class QuantizedProduct:
    """Emits sums += A B, over some blocks of one tile of weights.

    The fields from `sums` on are the call's arguments, as LLVM values.
    """

    builder: Any
    format: BlockFormat
    sums: Any
    """float32 [rows, TILE_COLUMNS]. They stay in memory, as accumulators fill the registers."""
    a: Any
    a_stride: Any
    rows: Any
    b: Any
    stream_bytes: Any
    headers: Any
    """Those of the tile."""
    tile_start: Any
    """The number of the tile's first block in the whole matrix."""
    first_block: Any
    end_block: Any
    lookahead_bytes: Any
    """The offset from each line of the first panel to the line to prefetch."""
    row_tile: Any
    shared: Any
    """Floats that row tile 0 may write for the later ones: one for each weight in the blocks."""

    def emit(self) -> None:
        builder = self.builder
        blocks = self.first_block, self.end_block, I64(1)
        for rows in range(1, TILE_ROWS + 1):
            width = panels_at_once(rows)
            panels = I64(0), I64(TILE_PANELS), I64(width)
            with (
                builder.if_then(builder.icmp_signed("==", self.rows, I64(rows))),
                cgutils.for_range_slice(builder, *blocks) as (block, _),
                cgutils.for_range_slice(builder, *panels) as (panel, _),
            ):
                self._block(block, rows, panel, width)

    def _block(self, block: Any, rows: int, first_panel: Any, width: int) -> None:
        builder, form = self.builder, self.format
        number, scale_bytes = builder.add(self.tile_start, block), form.stored_scale_dtype.itemsize
        group = builder.lshr(block, I64(form.group_shift))
        header = self._at(
            self.headers, (group, form.header_bytes), (first_panel, LANES * scale_bytes)
        )
        prefetch(builder, self._at(header, (I64(1), _HEADER_PREFETCH_DISTANCE_BYTES)))
        stream_set = builder.urem(number, I64(STREAM_SETS))
        stream = builder.add(builder.mul(stream_set, I64(TILE_PANELS)), first_panel)
        codes = self._at(
            self.b,
            (builder.mul(stream, self.stream_bytes), 1),
            (builder.udiv(number, I64(STREAM_SETS)), form.run_bytes),
        )
        inputs = [
            self._at(self.a, (self.a_stride, row), (block, form.input_words)) for row in range(rows)
        ]
        totals = [
            [cgutils.alloca_once_value(builder, start) for _ in range(width)]
            for start in map(self._start, inputs)
        ]
        self._multiply(block, first_panel, codes, inputs, totals)

        stored = numba.from_dtype(form.stored_scale_dtype)
        for panel in range(width):
            scales, offsets = (
                load_widened(
                    builder, self._at(header, (I64(first + panel * LANES), scale_bytes)), stored
                )
                for first in (0, TILE_COLUMNS * form.has_offsets)
            )
            for row, own in enumerate(totals):
                index = I64(row * TILE_COLUMNS + panel * LANES)
                target = self._at(self.sums, (first_panel, LANES), (index, 1))
                old, total = load_vector(builder, target, F32), builder.load(own[panel])
                new = self._add_scaled(old, total, scales, offsets, inputs[row])
                store_vector(builder, new, target)

    def _start(self, inputs: Any) -> Any:
        return self._input_word(inputs, INPUT_START, I32)

    def _multiply(
        self, block: Any, first_panel: Any, codes: Any, inputs: list[Any], totals: list[list[Any]]
    ) -> None:
        builder, form = self.builder, self.format
        parts = 8 // form.code_bits
        with self._steps(codes, totals) as (step, lines):
            for part in range(parts):
                forget_loads(builder)
                columns = [self._unsigned(load_vector(builder, line, I32), part) for line in lines]
                for row, own in zip(inputs, totals, strict=True):
                    factor = load_splat(builder, self._at(row, (step, parts), (I64(part), 1)), I32)
                    for column, total in zip(columns, own, strict=True):
                        new = form.dot.add(builder, builder.load(total), column, factor)
                        builder.store(new, total)

    @contextmanager
    def _steps(self, codes: Any, totals: list[list[Any]]) -> Iterator[tuple[Any, list[Any]]]:
        """Loop over a block's steps, with the address of each panel's line."""
        with cgutils.for_range(self.builder, _opaque(self.builder, self.format.steps)) as loop:
            line, panels = self._at(codes, (loop.index, LINE_BYTES)), range(len(totals[0]))
            if len(totals) > MEMORY_BOUND_ROWS:
                prefetch(self.builder, self._at(line, (self.lookahead_bytes, 1)))
            yield loop.index, [self._at(line, (self.stream_bytes, panel)) for panel in panels]

    def _unsigned(self, words: Any, part: int) -> Any:
        """Return four depths of each word as bytes: the integers plus the format's zero point."""
        builder, form = self.builder, self.format
        if form.code_bits == 8:
            return words
        pairs = builder.bitcast(words, BYTES)
        halves = builder.lshr(pairs, BYTES(4)) if part else builder.and_(pairs, BYTES(15))
        codes = builder.bitcast(halves, WORDS)
        if form.code_type == CodeType.INT4:
            return codes
        return byte_dot.look_up(builder, [form.zero_point + x for x in DOUBLED_FP4], codes)

    def _add_scaled(self, old: Any, total: Any, scales: Any, offsets: Any, inputs: Any) -> Any:
        scaled = self.format.dot.scaled(self.builder, total, scales)
        new = self._multiply_add(scaled, self._input_word(inputs, INPUT_SCALE, F32), old)
        if self.format.has_offsets:
            new = self._multiply_add(offsets, self._input_word(inputs, INPUT_SUM, F32), new)
        return new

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

    def _multiply(
        self, block: Any, first_panel: Any, codes: Any, inputs: list[Any], totals: list[list[Any]]
    ) -> None:
        """Widening costs nearly as much as a full tile's products, so full tiles share it."""
        builder, size = self.builder, self.format.block_size
        if len(totals) < TILE_ROWS:
            with self._depths(codes, totals) as (depth, columns):
                self._add_depth(depth, columns, inputs, totals)
            return
        own_block = builder.sub(block, self.first_block), size * TILE_COLUMNS
        shared = self._at(self.shared, own_block, (first_panel, LANES))

        def panels_at(depth: Any) -> list[Any]:
            row = self._at(shared, (depth, TILE_COLUMNS))
            return [self._at(row, (I64(panel), LANES)) for panel in range(len(totals[0]))]

        with (
            builder.if_then(builder.icmp_signed("==", self.row_tile, I64(0))),
            self._depths(codes, totals) as (depth, columns),
        ):
            for column, target in zip(columns, panels_at(depth), strict=True):
                store_vector(builder, column, target)
        with self._steps(codes, totals) as (step, _), self._depths_of(step) as (depth, _):
            columns = [load_vector(builder, source, F32) for source in panels_at(depth)]
            self._add_depth(depth, columns, inputs, totals)

    @contextmanager
    def _depths(self, codes: Any, totals: list[list[Any]]) -> Iterator[tuple[Any, list[Any]]]:
        """Loop over a block's depths, with each panel's weights in float32."""
        with self._steps(codes, totals) as (step, lines), self._depths_of(step) as (depth, index):
            yield depth, [self._widened(self._at(line, (index, LANES))) for line in lines]

    @contextmanager
    def _depths_of(self, step: Any) -> Iterator[tuple[Any, Any]]:
        """Loop over a step's depths, as positions in the block and in the step."""
        builder = self.builder
        with cgutils.for_range(builder, _opaque(builder, 4)) as loop:
            forget_loads(builder)
            yield builder.add(builder.mul(step, I64(4)), loop.index), loop.index

    def _add_depth(
        self, depth: Any, columns: list[Any], inputs: list[Any], totals: list[list[Any]]
    ) -> None:
        builder = self.builder
        for row, own in zip(inputs, totals, strict=True):
            factor = load_splat(builder, self._at(row, (depth, 1)), F32)
            for column, total in zip(columns, own, strict=True):
                builder.store(self._multiply_add(factor, column, builder.load(total)), total)

    def _widened(self, source: Any) -> Any:
        """With a zero after its sign, an FP8's bits are those of a float16 256 times smaller."""
        builder, halves = self.builder, ir.VectorType(ir.IntType(16), LANES)
        codes = builder.sext(load_vector(builder, source, ir.IntType(8)), halves)
        bits = builder.and_(builder.shl(codes, halves(7)), halves(~0x4000))
        return emit_widen(builder, bits, types.int16)

    def _add_scaled(self, old: Any, total: Any, scales: Any, offsets: Any, inputs: Any) -> Any:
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
    stream_bytes: Any,
    headers: Any,
    tile_start: Any,
    first_block: Any,
    end_block: Any,
    lookahead_bytes: Any,
    row_tile: Any,
    shared: Any,
) -> Any:
    form = BlockFormat.from_name(format_name.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = QuantizedProduct if form.quantizes_inputs else Fp8Product
        kind(builder, form, *args[1:]).emit()

    size = types.int64
    return types.void(format_name, sums, a, size, size, b, size, headers, *[size] * 5, shared), emit
