"""Compiles the CPU kernels with numba: detects the instruction sets, and caches the code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
import xxhash
from numba.core import caching, codegen
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from phasesplit.core.host.machine import cache_folder
from phasesplit.kernels.cpu.checked_files import CheckedCacheFiles

Function = TypeVar("Function", bound=Callable[..., Any])
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Stored = NDArray[Any]
"""Weights or KV. numba has no 16-bit floats, so bfloat16 goes as uint16 and float16 as int16."""
Pointer = Any

STORED_AS = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}

_features = numba.config.CPU_FEATURES
_FEATURES = (codegen.get_host_cpu_features() if _features is None else _features).split(",")
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX512_BYTES = "+avx512bw" in _FEATURES
HAS_BF16_DOT = "+avx512bf16" in _FEATURES
HAS_INT8_DOT = "+avx512vnni" in _FEATURES
HAS_AMX = HAS_BF16_DOT and "+amx-bf16" in _FEATURES

# numba's cache misses changes to the files that a kernel imports from. So the cache folder is named
# after a hash of this whole package.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
CACHE_FOLDER = cache_folder("kernels", xxhash.xxh3_64_hexdigest(_SOURCES))


# No fast-math: it would let LLVM reorder sums, which breaks batch invariance.
_OPTIONS = {"cache": True, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile on first use, for calls from Python or from other compiled code."""
    with _use_kernel_cache():
        return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))


def compile_for_c(function: Callable[..., None], signature: Any) -> Any:
    """Compile to a C function now. Its `address` is valid for as long as the result is alive."""
    with _use_kernel_cache():
        return numba.cfunc(signature, **_OPTIONS)(function)


@contextmanager
def _use_kernel_cache() -> Iterator[None]:
    with global_compiler_lock:  # Both settings are global to the process.
        previous = numba.config.CACHE_DIR, caching.IndexDataCacheFile
        numba.config.CACHE_DIR, caching.IndexDataCacheFile = str(CACHE_FOLDER), CheckedCacheFiles
        try:
            yield
        finally:
            numba.config.CACHE_DIR, caching.IndexDataCacheFile = previous


def intrinsic(definition: Callable[..., Any], prefer_literal: bool = False) -> Callable[..., Any]:
    """Make a function that emits LLVM IR callable from kernels."""
    wrap = numba.extending.intrinsic(prefer_literal=prefer_literal)
    return cast(Callable[..., Any], wrap(definition))


def literal_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An `intrinsic` whose constant arguments have a `literal_value` at compile time."""
    return intrinsic(definition, prefer_literal=True)


def as_stored(tensor: torch.Tensor) -> Stored:
    return tensor.view(STORED_AS[tensor.dtype]).numpy()
