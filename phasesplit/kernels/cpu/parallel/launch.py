"""Encodes a kernel launch as a row of integers, which native code can run without Python.

As on a GPU, a launch is a grid of independent tasks, and one call of a kernel computes one task.
The kernel's first parameter is the `Task`. An array argument arrives as a pointer to its first
element.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from phasesplit.kernels.cpu.jit import Pointer, compile_for_c, intrinsic, kernel
from phasesplit.kernels.cpu.primitives import I64

Array = NDArray[Any]
Argument = Array | int | float
Launches = NDArray[np.int64]
"""[launches, LAUNCH_WORDS]"""

# The most arguments of each kind that a kernel may take. Arrays and booleans count as integers.
_MAX_FLOATS, _MAX_INTEGERS = 3, 18
# The words of a launch. Addresses count as integers, and floats are stored as their bits.
_FUNCTION, ROWS, _TASK_ROWS, _COLUMNS, _FLOATS = range(5)
_INTEGERS = _FLOATS + _MAX_FLOATS
LAUNCH_WORDS = _INTEGERS + _MAX_INTEGERS


class Grid(NamedTuple):
    """The tasks of a launch: the rows of `over`, in groups of `task_rows`, times `columns`."""

    over: Array
    task_rows: int
    columns: int = 1
    scratch_floats: int = 0


class Task(NamedTuple):
    first_row: int
    end_row: int
    column: int
    scratch: Pointer
    """float32 scratch memory, private to the thread that runs the task."""


_SCRATCH = types.CPointer(types.float32)
_TASK = types.NamedTuple((types.int64, types.int64, types.int64, _SCRATCH), Task)


def encode(function: Callable[..., None], grid: Grid, arguments: Sequence[Argument]) -> Launches:
    """Return one launch. It holds addresses, so the caller must keep the arrays alive."""
    kinds: tuple[Any, ...] = tuple(
        each.dtype if isinstance(each, np.ndarray) else type(each) for each in arguments
    )
    compiled, layout = _compile(function, kinds)
    floats = [each for each in arguments if isinstance(each, float)]
    integers = [
        address_of(each) if isinstance(each, np.ndarray) else each
        for _, each in integer_words(arguments)
    ]
    sizes = len(grid.over), grid.task_rows, grid.columns
    words = layout.pack(compiled.address, *sizes, *floats, *integers)
    return np.ndarray((1, LAUNCH_WORDS), np.int64, bytearray(words))


def integer_words(arguments: Sequence[Argument]) -> list[tuple[int, Array | int]]:
    """Pair each array and integer with the index of its word in the launch."""
    return list(enumerate((each for each in arguments if not isinstance(each, float)), _INTEGERS))


def address_of(array: Array) -> int:
    if not array.flags.c_contiguous:
        raise ValueError(f"A kernel needs contiguous arrays, and got strides of {array.strides}.")
    return array.ctypes.data


@functools.cache
def _compile(function: Callable[..., None], kinds: tuple[Any, ...]) -> tuple[Any, struct.Struct]:
    """Return the C function, and the layout of its launches, with unused words as padding."""
    signature = signature_for(kinds)
    floats = signature.args.count(types.float64)
    integers = len(kinds) - floats
    spare_floats, spare_integers = _MAX_FLOATS - floats, _MAX_INTEGERS - integers
    layout = f"{_FLOATS}q {floats}d {8 * spare_floats}x {integers}q {8 * spare_integers}x"
    return compile_for_c(function, signature), struct.Struct(layout)


def signature_for(kinds: Sequence[Any]) -> Any:
    """Return a kernel's numba signature. Each kind is an array's dtype, or a number's class."""
    parameters = (
        types.CPointer(numba.from_dtype(kind))
        if isinstance(kind, np.dtype)
        else (types.float64 if issubclass(kind, float) else types.int64)
        for kind in kinds
    )
    return types.void(_TASK, *parameters)


@kernel
def count_tasks(launch: Pointer) -> int:
    tasks: int = -(-launch[ROWS] // launch[_TASK_ROWS]) * launch[_COLUMNS]
    return tasks


@kernel
def run_task(launch: Pointer, index: int, scratch: Pointer) -> None:
    row_block, column = divmod(index, launch[_COLUMNS])
    first_row = row_block * launch[_TASK_ROWS]
    end_row = min(first_row + launch[_TASK_ROWS], launch[ROWS])
    call_kernel(launch, Task(first_row, end_row, column, scratch))


@intrinsic
def call_kernel(typing: Any, launch: Any, task: Any) -> Any:
    """Pass every argument word, whatever the kernel's signature.

    Linux's calling conventions place floats and integers independently, and the caller removes
    the arguments. So a kernel finds those that it declares, and ignores the rest.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = [builder.load(builder.gep(args[0], [I64(word)])) for word in range(LAUNCH_WORDS)]
        floats = [builder.bitcast(word, ir.DoubleType()) for word in words[_FLOATS:_INTEGERS]]
        arguments = [args[1], *floats, *words[_INTEGERS:]]
        function = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        builder.call(builder.inttoptr(words[_FUNCTION], function.as_pointer()), arguments)

    return types.void(launch, _TASK), emit
