"""Atomics, semaphores and a clock for compiled code, so that threads cooperate without the GIL.

Every atomic operation is on an int64, and is sequentially consistent.
"""

import platform
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from phasesplit.kernels.cpu.jit import intrinsic
from phasesplit.kernels.cpu.primitives import I32, I64, call

_WORD = types.CPointer(types.int64)


@intrinsic
def load(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "seq_cst", 8, typ=I64)

    return types.int64(_WORD), emit


def _read_modify_write(operation: str) -> Callable[..., Any]:
    """Make a function of (word, value) that returns the word's old value."""

    def definition(typing: Any, word: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, *args, "seq_cst")

        return types.int64(_WORD, types.int64), emit

    return intrinsic(definition)


exchange = _read_modify_write("xchg")
fetch_add = _read_modify_write("add")


@intrinsic
def compare_and_swap(typing: Any, word: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst", "seq_cst"), 1)

    return types.boolean(_WORD, types.int64, types.int64), emit


@intrinsic
def pause(typing: Any) -> Any:
    """Tell the processor that this is a spin loop, so that an SMT sibling gets the core."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def monotonic_ns(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, I64, size=2)
        call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = (builder.load(builder.gep(timespec, [I64(i)])) for i in (0, 1))
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(), emit


@intrinsic
def sched_yield(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "sched_yield", I32)

    return types.void(), emit


def _semaphore_function(name: str, *constants: int) -> Callable[..., Any]:
    """Bind a function of POSIX semaphores, which are futexes with a portable interface."""

    def definition(typing: Any, semaphore: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            call(builder, name, I32, args[0], *map(I32, constants))

        return types.void(_WORD), emit

    return intrinsic(definition)


sem_init = _semaphore_function("sem_init", 0, 0)
sem_wait = _semaphore_function("sem_wait")
sem_post = _semaphore_function("sem_post")
