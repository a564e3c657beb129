"""The GEMM micro-kernel: up to six rows of A times panels of B, accumulated in registers.

Each output is one chain of multiply-adds in order of depth, whatever the tile's shape. That is why
a row's result is bit-identical in any batch and on any thread. The classes here emit LLVM IR, and
subclasses change only how B is addressed or multiplied. See the package's docstring for terms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import cgutils

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.primitives import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    call,
    forget_loads,
    load_depth,
    load_splat,
    load_vector,
    load_widened,
    prefetch,
)

TILE_ROWS = 6
TILE_PANELS = 4
TILE_COLUMNS = TILE_PANELS * LANES
# Three quarters of the vector registers hold the tallest tile's sums; the rest hold operands.
_STRIP_PANELS = TILE_PANELS if jit.HAS_BF16_DOT else 1
STRIP_COLUMNS = _STRIP_PANELS * LANES
"""With bf16 instructions a strip is as wide as a tile, which is the layout that AMX needs.

Otherwise it is one panel, so a tile of one row reads four strips at once. Decode is limited by
memory, and a core reads four sequences faster than one.
"""
_MEMORY_BOUND_ROWS = 4 if jit.HAS_AVX512 else 1


def panels_at_once(rows: int) -> int:
    """How many panels a tile of `rows` rows spans.

    With AVX2, 3 rows of 2 panels would leave no register for A, and the sums would spill.
    """
    return TILE_PANELS if jit.HAS_AVX512 else {1: TILE_PANELS, 2: 2}.get(rows, 1)


def emit_bf16_dot(builder: Any, total: Any, a_pairs: Any, b_pairs: Any) -> Any:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, a_pairs, b_pairs)


@dataclass
class Product:
    """Emits the code for out = A B, where B is [strips, steps, columns] of 32-bit words.

    The fields from `out` on are the call's arguments, as LLVM values.
    """

    builder: Any
    a_type: Any
    b_type: Any
    out: Any
    out_stride: Any
    a: Any
    a_stride: Any
    rows: Any
    b: Any
    panels: Any
    steps: Any
    lookahead: Any
    """The offset in elements from B to the data to prefetch. Subclasses give it other meanings."""

    @property
    def depth_per_step(self) -> int:
        return 32 // int(self.b_type.bitwidth)

    def emit(self) -> None:
        builder = self.builder
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", self.rows, I64(rows))):
                wide = panels_at_once(rows)
                whole = builder.and_(self.panels, I64(-wide))
                self._tiles(rows, wide, I64(0), whole)
                if wide > 1:
                    self._tiles(rows, 1, whole, self.panels)

    def _tiles(self, rows: int, width: int, first_panel: Any, end_panel: Any) -> None:
        builder = self.builder
        with cgutils.for_range_slice(builder, first_panel, end_panel, I64(width)) as (panel, _):
            panels = [builder.add(panel, I64(index)) for index in range(width)]
            outs = [[self._out(row, panel) for panel in panels] for row in range(rows)]
            sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in row] for row in outs]
            self._loop(panels, sums)
            for out_row, sum_row in zip(outs, sums, strict=True):
                for out, total in zip(out_row, sum_row, strict=True):
                    builder.store(builder.load(total), out, align=1)

    def _loop(self, panels: list[Any], sums: list[list[Any]]) -> None:
        with cgutils.for_range(self.builder, self._iterations()) as loop:
            self._step(loop.index, panels, sums)

    def _iterations(self) -> Any:
        return self.steps

    def _step(self, step: Any, panels: list[Any], sums: list[list[Any]]) -> None:
        builder = self.builder
        sources = [self._b(step, panel) for panel in panels]
        for panel in panels if self._prefetches(sums) else ():
            prefetch(builder, self._prefetch_address(step, panel))
        # If A is bfloat16, use the dot-product instruction, which handles two depths at once.
        paired = self.a_type == types.uint16
        for part in range(1 if paired else self.depth_per_step):
            if part and len(sums) == TILE_ROWS and not jit.HAS_AVX512:
                forget_loads(builder)
            columns = [
                load_vector(builder, source, I32) if paired else self._widened(source, part)
                for source in sources
            ]
            depth = self._offset(step, I64(self.depth_per_step), I64(part))
            for row, sum_row in enumerate(sums):
                factor = load_splat(builder, self._a(row, depth), I32 if paired else F32)
                for column, total in zip(columns, sum_row, strict=True):
                    old = builder.load(total)
                    if paired:
                        new = emit_bf16_dot(builder, old, factor, column)
                    else:
                        new = call(builder, "llvm.fmuladd.v16f32", VECTOR, factor, column, old)
                    builder.store(new, total)

    def _prefetches(self, sums: list[list[Any]]) -> bool:
        """Whether to prefetch B. For few rows, the hardware prefetcher alone is faster."""
        return len(sums) > _MEMORY_BOUND_ROWS

    def _widened(self, source: Any, part: int) -> Any:
        return load_depth(self.builder, source, self.b_type, part)

    def _a(self, row: int, depth: Any) -> Any:
        return self.builder.gep(self.a, [self._offset(I64(row), self.a_stride, depth)])

    def _b(self, step: Any, panel: Any) -> Any:
        width = I64(_STRIP_PANELS)
        line = self._offset(self.builder.udiv(panel, width), self.steps, step)
        return self._b_vector(self._offset(line, width, self.builder.urem(panel, width)))

    def _prefetch_address(self, step: Any, panel: Any) -> Any:
        return self.builder.gep(self._b(step, panel), [self.lookahead])

    def _b_vector(self, index: Any) -> Any:
        return self.builder.gep(self.b, [self.builder.mul(index, I64(LANES * self.depth_per_step))])

    def _out(self, row: int, panel: Any) -> Any:
        offset = self._offset(I64(row), self.out_stride, self.builder.mul(panel, I64(LANES)))
        return self.builder.bitcast(self.builder.gep(self.out, [offset]), VECTOR.as_pointer())

    def _offset(self, major: Any, stride: Any, minor: Any) -> Any:
        return self.builder.add(self.builder.mul(major, stride), minor)


class PanelProduct(Product):
    """B is float32 [panels, `lookahead` steps, 16]. It was just written, so needs no prefetch."""

    def _prefetches(self, sums: list[list[Any]]) -> bool:
        return False

    def _b(self, step: Any, panel: Any) -> Any:
        return self._b_vector(self._offset(panel, self.lookahead, step))


class PagedKeysProduct(Product):
    """B is the keys in the paged KV cache. Each block is one panel of [steps, 16].

    `lookahead` is (B's block table, the base pointer to prefetch from, its block table).
    """

    def _prefetches(self, sums: list[list[Any]]) -> bool:
        return True

    def _b(self, step: Any, panel: Any) -> Any:
        return self._in_block(self.b, self.builder.extract_value(self.lookahead, 0), step, panel)

    def _prefetch_address(self, step: Any, panel: Any) -> Any:
        start, table = (self.builder.extract_value(self.lookahead, index) for index in (1, 2))
        return self._in_block(start, table, step, panel)

    def _in_block(self, start: Any, table: Any, step: Any, panel: Any) -> Any:
        line = self._offset(_block_at(self.builder, table, panel), self.steps, step)
        return self.builder.gep(start, [self.builder.mul(line, I64(LANES * self.depth_per_step))])


class PagedValuesProduct(Product):
    """B is the values in the paged KV cache: a row for each token, and 16 rows in a block.

    `lookahead` is as in `PagedKeysProduct`.
    """

    @property
    def depth_per_step(self) -> int:
        return 1

    def _loop(self, panels: list[Any], sums: list[list[Any]]) -> None:
        builder, tokens = self.builder, I64(BLOCK_TOKENS)
        table, later_start, later_table = cgutils.unpack_tuple(builder, self.lookahead)
        block_size = builder.mul(self.panels, I64(BLOCK_TOKENS * LANES))
        with cgutils.for_range_slice(builder, I64(0), self.steps, tokens) as (first, index):
            self._first_step = first
            self._block, self._later_block = (
                builder.gep(start, [builder.mul(_block_at(builder, blocks, index), block_size)])
                for start, blocks in ((self.b, table), (later_start, later_table))
            )
            end = call(builder, "llvm.smin.i64", I64, builder.add(first, tokens), self.steps)
            with cgutils.for_range_slice(builder, first, end, I64(1)) as (step, _):
                self._step(step, panels, sums)

    def _prefetches(self, sums: list[list[Any]]) -> bool:
        return True

    def _widened(self, source: Any, part: int) -> Any:
        return load_widened(self.builder, source, self.b_type)

    def _b(self, step: Any, panel: Any) -> Any:
        vectors = self._offset(self.builder.sub(step, self._first_step), self.panels, panel)
        return self.builder.gep(self._block, [self.builder.mul(vectors, I64(LANES))])

    def _prefetch_address(self, step: Any, panel: Any) -> Any:
        """Each panel prefetches its own part of the block, which spreads the loads evenly."""
        vectors = self._offset(panel, I64(BLOCK_TOKENS), self.builder.sub(step, self._first_step))
        return self.builder.gep(self._later_block, [self.builder.mul(vectors, I64(LANES))])


def _block_at(builder: Any, table: Any, index: Any) -> Any:
    return builder.sext(builder.load(builder.gep(table, [index])), I64)


def as_function(kind_for: Callable[[Any], type[Product]]) -> Callable[..., None]:
    """Make a product callable from kernels. `kind_for` picks its class from B's element type."""

    def definition(
        typing: Any,
        out: Any,
        out_stride: Any,
        a: Any,
        a_stride: Any,
        rows: Any,
        b: Any,
        panels: Any,
        steps: Any,
        lookahead: Any,
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            kind_for(b.dtype)(builder, a.dtype, b.dtype, *args).emit()

        size = types.int64
        return types.void(out, size, a, size, size, b, size, size, lookahead), emit

    return jit.intrinsic(definition)
