"""Launches the kernels that read a packed matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from phasesplit.kernels.cpu.parallel.launch import Array, Grid
from phasesplit.kernels.cpu.pointwise import TASK_ROWS
from phasesplit.kernels.cpu.products import linear
from phasesplit.kernels.cpu.products.packing import PackedMatrix
from phasesplit.kernels.cpu.tile import TILE_COLUMNS

_NO_BIAS = np.empty(0, np.float32)


@dataclass(frozen=True)
class ProductKernels:
    """The fields are the back end's methods and instruction sets."""

    empty: Callable[..., Array]
    launch: Callable[..., None]
    bf16_dot: bool
    uses_amx: bool

    def embed(self, token_ids: Array, table: PackedMatrix, max_tokens: int) -> Array:
        out = self.empty(max_tokens, table.inputs)
        grid, steps = Grid(token_ids, TASK_ROWS), table.strips.shape[1]
        self.launch(linear.unpack_rows, grid, token_ids, table.strips, steps, out, table.inputs)
        return out

    def linear(self, x: Array, matrix: PackedMatrix) -> Array:
        x, out = self.inputs(x, matrix), self.empty(len(x), matrix.outputs)
        columns = -(-matrix.outputs // TILE_COLUMNS)
        self.launch(
            linear.multiply_amx if self.uses_amx else linear.multiply,
            Grid(x, linear.TASK_ROWS, columns, linear.SCRATCH_FLOATS),
            x,
            x.shape[1],
            matrix.strips,
            matrix.strips.shape[1],
            _NO_BIAS if matrix.bias is None else matrix.bias,
            matrix.bias is not None,
            out,
            matrix.outputs,
        )
        return out

    def inputs(self, x: Array, matrix: PackedMatrix) -> Array:
        """Pad rows to the matrix's depth, and convert them to bfloat16 if needed."""
        grid, width = Grid(x, TASK_ROWS), matrix.padded_inputs
        if self.bf16_dot or width != matrix.inputs:
            converted = self.empty(len(x), width, dtype=np.uint16 if self.bf16_dot else np.float32)
            self.launch(linear.convert_rows, grid, x, matrix.inputs, converted, width)
            x = converted
        return x
