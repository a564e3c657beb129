"""The AVX-512 paths, as far as they can be checked on a processor that may lack them."""

import os
import platform
import re
import subprocess
import sys

import pytest

from phasesplit.kernels.cpu import jit

pytestmark = pytest.mark.slow

COMPILE = """
import numba
import numpy as np
from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.parallel import launch
from phasesplit.kernels.cpu.products import linear, quantized
from phasesplit.kernels.cpu.products.block_format import BlockFormat

assert jit.HAS_BF16_DOT and jit.HAS_INT8_DOT
for function, *types in [
    (linear.multiply, "uint16", "uint16"),
    (quantized.multiply_kernel(BlockFormat("int8", 64, 0, "bfloat16", False)), "int32", "uint8"),
    (quantized.multiply_kernel(BlockFormat("int4", 32, 0, "float16", False)), "int32", "uint8"),
]:
    rows, weights, floats = map(np.dtype, [*types, "float32"])
    signature = launch.signature_for([rows, int, weights, int, floats, bool, floats, int])
    print(numba.cfunc(signature, error_model="numpy")(function)._library.get_asm_str(), "END")
"""


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernel_tests_pass_with_the_instructions_emulated(tmp_path):
    plugin = "tests.support.models.emulate_avx512"
    arguments = [
        "-m",
        "pytest",
        "-p",
        plugin,
        "tests/kernels/test_cpu_kernels.py",
        "tests/kernels/test_fp8_kv.py",
    ]
    arguments += ["-k", "dot"]
    summary = python(*arguments, XDG_CACHE_HOME=str(tmp_path)).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


def check_products_for(tmp_path, processor, features, tests):
    """Run these product tests with the kernels compiled for another processor."""
    files = ["tests/kernels/test_cpu_kernels.py", "tests/kernels/test_quantized_products.py"]
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    output = python("-m", "pytest", *files, "-k", tests, XDG_CACHE_HOME=str(tmp_path), **target)
    assert "passed" in output.splitlines()[-1]


@pytest.mark.skipif(not jit.HAS_AVX512, reason="the other tests take that path already")
def test_products_are_right_with_only_avx2(tmp_path):
    tests = "(small_integers or rounded_inputs) and not Q6_K"
    check_products_for(tmp_path, "haswell", "+avx2,+fma,+f16c", tests)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM here has no x86 target")
def test_the_full_tiles_compile_to_24_dot_products_in_registers(tmp_path):
    *listings, _ = python(
        "-c",
        COMPILE,
        XDG_CACHE_HOME=str(tmp_path),
        NUMBA_CPU_NAME="cooperlake",
        NUMBA_CPU_FEATURES="+avx512f,+avx512bf16,+avx512vnni",
    ).split("END")

    def registers(loop):
        return len(set(re.findall(r"(?:vdpbf16ps|vpdpbusd)\s.*, (%zmm\d+)$", loop, flags=re.M)))

    assert len(listings) == 3
    for assembly in listings:
        loop = max(re.split(r"^\.LBB\w+:|^\s+j\w+\s", assembly, flags=re.M), key=registers)
        assert registers(loop) == 24
        assert not re.search(r"%zmm.*\(%r[sb]p\)|\(%rsp\).*%zmm", loop), "sums spill to the stack"
