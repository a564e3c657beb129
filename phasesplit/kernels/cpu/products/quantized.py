"""Kernels for quantized matrices. Each is compiled for a `BlockFormat` when a model first uses it.

Inputs are quantized to int8 with a scale for each block. Most models have a few huge activations,
which would ruin a single scale for the whole row. No scale depends on another row, so results stay
batch-invariant.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.jit import Floats, Ints, Stored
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
    load_vector,
    pointer_to,
    prefetch,
    splat,
    store_vector,
    widen,
)
from phasesplit.kernels.cpu.products import linear
from phasesplit.kernels.cpu.products.block_format import (
    INPUT_SCALE,
    INPUT_START,
    INPUT_SUM,
    LINE_BYTES,
    STREAM_SETS,
    STREAMS,
    BlockFormat,
)
from phasesplit.kernels.cpu.products.byte_dot import INTEGER_BIAS
from phasesplit.kernels.cpu.products.quantized_tile import MEMORY_BOUND_ROWS, TILE_ROWS, accumulate
from phasesplit.kernels.cpu.tile import TILE_COLUMNS, TILE_PANELS

TASK_ROWS = 16 * TILE_ROWS
_CHUNK_BYTES = 16 << 10
"""The most weights that all of a task's rows use before the next. They stay in the L1 cache."""
SCRATCH_FLOATS = TASK_ROWS * TILE_COLUMNS + _CHUNK_BYTES
"""The sums, and a chunk of FP8 weights in float32."""
_INPUT_PREFETCH_DISTANCE_FLOATS = 1024
"""A block is a long chain of instructions, so the processor does not read far enough by itself."""

Kernel = Callable[..., None]


def _specialized(function: Kernel, name: str) -> Kernel:
    """numba names a function's symbol and its cache file after this."""
    function.__qualname__ = f"{function.__name__}_{name}"
    return function


@functools.cache
def multiply_kernel(form: BlockFormat) -> Kernel:
    name, input_words, run_bytes = form.name, form.input_words, form.run_bytes
    group_shift, header_bytes = form.group_shift, form.header_bytes
    max_chunk_blocks = _CHUNK_BYTES // (TILE_PANELS * run_bytes)

    def multiply(
        task: Task,
        x: Stored,
        x_stride: int,
        weights: Stored,
        stream_bytes: int,
        bias: Floats,
        has_bias: bool,
        out: Floats,
        outputs: int,
    ) -> None:
        """The same as `linear.multiply`, for quantized weights."""
        first_column, columns, bias = linear.locate(task, bias, outputs)
        blocks, task_rows = x_stride // input_words, task.end_row - task.first_row
        groups = ((blocks - 1) >> group_shift) + 1
        headers = at(weights, STREAMS * stream_bytes + task.column * groups * header_bytes)
        chunks = -(-blocks // max_chunk_blocks) if task_rows > MEMORY_BOUND_ROWS else 1
        for chunk in range(chunks):
            first_block, end_block = chunk * blocks // chunks, (chunk + 1) * blocks // chunks
            next_chunk_bytes = -(-(end_block - first_block) // STREAM_SETS) * run_bytes
            for first in range(0, task_rows, TILE_ROWS):
                rows, row = min(TILE_ROWS, task_rows - first), task.first_row + first
                sums = at(task.scratch, first * TILE_COLUMNS)
                target = at(out, row * outputs + first_column)
                if chunk == 0:
                    for index in range(rows * TILE_COLUMNS):
                        sums[index] = 0
                if chunk == chunks - 1:
                    for index in range(rows):
                        _prefetch_columns(at(target, index * outputs))
                accumulate(
                    name,
                    sums,
                    at(x, row * x_stride),
                    x_stride,
                    rows,
                    weights,
                    stream_bytes,
                    headers,
                    task.column * blocks,
                    first_block,
                    end_block,
                    # Each row tile prefetches one panel of the next chunk, so memory stays busy.
                    next_chunk_bytes + first // TILE_ROWS % TILE_PANELS * stream_bytes,
                    first // TILE_ROWS,
                    at(task.scratch, TASK_ROWS * TILE_COLUMNS),
                )
                if chunk == chunks - 1:
                    linear.copy_tile(sums, rows, columns, bias, has_bias, target, outputs)

    return _specialized(multiply, name)


@jit.intrinsic
def _prefetch_columns(typing: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for column in range(0, TILE_COLUMNS, LANES):
            prefetch(builder, builder.gep(args[0], [I64(column)]))

    return types.void(row), emit


@functools.cache
def quantize_kernel(form: BlockFormat) -> Kernel:
    name, block_size, input_words = form.name, form.block_size, form.input_words

    def quantize_rows(task: Task, x: Floats, blocks: int, out: Ints) -> None:
        for block in range(task.first_row * blocks, task.end_row * blocks):
            _quantize_block(name, at(x, block * block_size), at(out, block * input_words))

    return _specialized(quantize_rows, name)


@jit.literal_intrinsic
def _quantize_block(typing: Any, format_name: Any, source: Any, target: Any) -> Any:
    form = BlockFormat.from_name(format_name.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def larger(a: Any, b: Any) -> Any:
            return call(builder, "llvm.smax.v16i32", WORDS, a, b)

        def across_lanes(combine: Any, vectors: list[Any], distances: tuple[int, ...]) -> Any:
            vector = functools.reduce(combine, vectors)
            for distance in distances:
                order = WORDS([lane ^ distance for lane in range(LANES)])
                vector = combine(vector, builder.shuffle_vector(vector, vector, order))
            return vector

        _, floats, words = args
        firsts = range(0, form.block_size, LANES)
        values = [load_vector(builder, builder.gep(floats, [I64(each)]), F32) for each in firsts]
        for first in firsts:
            prefetch(builder, builder.gep(floats, [I64(first + _INPUT_PREFETCH_DISTANCE_FLOATS)]))
        # Magnitudes sort as their bits do. A NaN sorts last, so it reaches the scale.
        bits = [builder.and_(builder.bitcast(each, WORDS), WORDS(0x7FFFFFFF)) for each in values]
        tiny = builder.bitcast(VECTOR([1e-20] * LANES), WORDS)
        largest = builder.extract_element(across_lanes(larger, [*bits, tiny], (8, 4, 2, 1)), I32(0))
        scale = builder.fmul(builder.bitcast(largest, F32), F32(1 / 127))
        inverse = splat(builder, builder.fdiv(F32(127), builder.bitcast(largest, F32)), LANES)

        bias, codes = VECTOR([INTEGER_BIAS] * LANES), []
        for first, value in zip(firsts, values, strict=True):
            rounded = builder.bitcast(builder.fadd(builder.fmul(value, inverse), bias), WORDS)
            codes.append(builder.sub(rounded, builder.bitcast(bias, WORDS)))
            narrow = builder.trunc(codes[-1], ir.VectorType(ir.IntType(8), LANES))
            store_vector(builder, narrow, builder.gep(words, [I64(first // 4)]))

        sums = across_lanes(builder.add, codes, (8, 4, 1))
        pairs = [builder.extract_element(sums, I32(lane)) for lane in (0, 2)]
        start = form.dot.start(builder, *(builder.mul(x, I32(-form.zero_point)) for x in pairs))
        extras = {INPUT_SCALE: scale, INPUT_START: start}
        if form.has_offsets:
            extras[INPUT_SUM] = builder.fmul(builder.sitofp(builder.add(*pairs), F32), scale)
        for word, extra in extras.items():
            store_vector(builder, extra, builder.gep(words, [I64(form.block_size // 4 + word)]))

    return types.void(format_name, source, target), emit


def unpack_rows(
    task: Task,
    row_ids: Ints,
    weights: Stored,
    stream_bytes: int,
    code_values: Floats,
    code_bits: int,
    is_fp8: bool,
    block_size: int,
    group_shift: int,
    has_offsets: bool,
    out: Floats,
    inputs: int,
) -> None:
    """Dequantize rows of the original matrix. `weights` has the dtype of the scales."""
    streams, blocks = pointer_to(np.uint8, weights), -(-inputs // block_size)
    headers = pointer_to(weights, at(streams, STREAMS * stream_bytes))
    groups, header_size = ((blocks - 1) >> group_shift) + 1, TILE_COLUMNS * (1 + has_offsets)
    step_shift, mask = 3 if code_bits == 4 else 2, (1 << code_bits) - 1
    lane_stride, depth_stride = (1, LANES) if is_fp8 else (4, 1)
    run_bytes = (block_size >> step_shift) * LINE_BYTES
    for index in range(task.first_row, task.end_row):
        tile, column = divmod(row_ids[index], TILE_COLUMNS)
        for block in range(blocks):
            header = at(headers, (tile * groups + (block >> group_shift)) * header_size + column)
            scale = widen(header[0])
            offset = widen(header[TILE_COLUMNS]) if has_offsets else np.float32(0)
            run, stream_set = divmod(tile * blocks + block, STREAM_SETS)
            stream = at(streams, (stream_set * TILE_PANELS + column // LANES) * stream_bytes)
            codes = at(stream, run * run_bytes + column % LANES * lane_stride)
            target = at(out, index * inputs + block * block_size)
            for depth in range(min(block_size, inputs - block * block_size)):
                byte = codes[(depth >> step_shift) * LINE_BYTES + (depth & 3) * depth_stride]
                target[depth] = code_values[byte >> (depth & code_bits & 4) & mask] * scale + offset
