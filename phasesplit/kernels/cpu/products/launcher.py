"""Launches the kernels that read a packed matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phasesplit.kernels.cpu.jit import Ints
from phasesplit.kernels.cpu.parallel.launch import Argument, Array, Grid
from phasesplit.kernels.cpu.pointwise import TASK_ROWS
from phasesplit.kernels.cpu.products import linear, quantized
from phasesplit.kernels.cpu.products.packing import PackedMatrix
from phasesplit.kernels.cpu.products.quantized_packing import code_values
from phasesplit.kernels.cpu.tile import TILE_COLUMNS

_NO_BIAS = np.empty(0, np.float32)


class ProductLaunch(NamedTuple):
    function: Callable[..., None]
    grid: Grid
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class ProductKernels:
    """The fields are the back end's methods and instruction sets."""

    empty: Callable[..., Array]
    launch: Callable[..., None]
    bf16_dot: bool
    uses_amx: bool

    def embed(self, token_ids: Array, table: PackedMatrix, max_tokens: int) -> Array:
        out, form = self.empty(max_tokens, table.inputs), table.format
        grid, size = Grid(token_ids, TASK_ROWS), table.stride
        if not form:
            self.launch(linear.unpack_rows, grid, token_ids, table.strips, size, out, table.inputs)
            return out
        self.launch(
            quantized.unpack_rows,
            grid,
            token_ids,
            table.strips.view(form.stored_scale_dtype),
            size,
            code_values(form),
            form.code_bits,
            not form.quantizes_inputs,
            form.block_size,
            form.group_shift,
            form.has_offsets,
            out,
            table.inputs,
        )
        if table.input_order is None:
            return out
        return self._take_columns(out, table.input_order.argsort().astype(np.int32))

    def linear(self, x: Array, matrix: PackedMatrix) -> Array:
        x, out = self.inputs(x, matrix), self.empty(len(x), matrix.outputs)
        function, grid, arguments = self.product(x, matrix, out)
        self.launch(function, grid, *arguments)
        return out

    def inputs(self, x: Array, matrix: PackedMatrix) -> Array:
        """Give rows the order, padding and number type that the matrix's product reads."""
        form, width = matrix.format, matrix.padded_inputs
        if matrix.input_order is not None:
            x = self._take_columns(x, matrix.input_order)
        rounds = self.bf16_dot and not form
        if rounds or width != matrix.inputs:
            converted = self.empty(len(x), width, dtype=np.uint16 if rounds else np.float32)
            self.launch(linear.convert_rows, Grid(x, TASK_ROWS), x, matrix.inputs, converted, width)
            x = converted
        if form and form.quantizes_inputs:
            blocks = width // form.block_size
            codes = self.empty(len(x), blocks * form.input_words, dtype=np.int32)
            self.launch(quantized.quantize_kernel(form), Grid(x, TASK_ROWS), x, blocks, codes)
            x = codes
        return x

    def product(self, x: Array, matrix: PackedMatrix, out: Array) -> ProductLaunch:
        """Return the launch that computes `out` from the result of `inputs`."""
        columns = -(-matrix.outputs // TILE_COLUMNS)
        if matrix.format:
            function = quantized.multiply_kernel(matrix.format)
            grid = Grid(x, quantized.TASK_ROWS, columns, quantized.SCRATCH_FLOATS)
        else:
            function = linear.multiply_amx if self.uses_amx else linear.multiply
            grid = Grid(x, linear.TASK_ROWS, columns, linear.SCRATCH_FLOATS)
        weights = matrix.strips, matrix.stride
        bias = (_NO_BIAS, False) if matrix.bias is None else (matrix.bias, True)
        return ProductLaunch(function, grid, (x, x.shape[1], *weights, *bias, out, matrix.outputs))

    def _take_columns(self, x: Array, order: Ints) -> Array:
        out = self.empty(*x.shape)
        self.launch(linear.take_columns, Grid(x, TASK_ROWS), x, order, len(order), out)
        return out
