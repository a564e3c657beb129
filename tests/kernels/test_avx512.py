"""The AVX-512 paths, as far as they can be checked on a processor that may lack them."""

import os
import platform
import re
import subprocess
import sys

import pytest

from phasesplit.kernels.cpu import jit

COMPILE = """
import sys
import numba
import numpy as np
from phasesplit.kernels.cpu import jit
from phasesplit.kernels.cpu.products import linear
from phasesplit.kernels.cpu.parallel import launch

assert jit.HAS_BF16_DOT and jit.HAS_INT8_DOT
rows, weights, floats = map(np.dtype, [*sys.argv[1:], "float32"])
signature = launch.signature_for([rows, int, weights, int, floats, bool, floats, int])
print(numba.cfunc(signature, error_model="numpy")(linear.multiply)._library.get_asm_str())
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
        "tests/kernels/test_int8.py",
    ]
    arguments += ["-k", "dot or rounded"]
    summary = python(*arguments, XDG_CACHE_HOME=str(tmp_path)).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


@pytest.mark.skipif(not jit.HAS_AVX512, reason="the other tests take that path already")
def test_products_are_right_without_avx512_too(tmp_path):
    files = ["tests/kernels/test_cpu_kernels.py", "tests/kernels/test_int8.py"]
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    arguments = ["-m", "pytest", *files, "-k", "small_integers or rounded"]
    assert "passed" in python(*arguments, XDG_CACHE_HOME=str(tmp_path), **avx2).splitlines()[-1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM here has no x86 target")
@pytest.mark.parametrize(
    ("instruction", "types"),
    [("vdpbf16ps", ("uint16", "uint16")), ("vpdpbusd", ("int32", "uint8"))],
)
def test_the_full_tile_compiles_to_24_dot_products_in_registers(tmp_path, instruction, types):
    assembly = python(
        "-c",
        COMPILE,
        *types,
        XDG_CACHE_HOME=str(tmp_path),
        NUMBA_CPU_NAME="cooperlake",
        NUMBA_CPU_FEATURES="+avx512f,+avx512bf16,+avx512vnni",
    )

    def registers(loop):
        return len(set(re.findall(rf"{instruction}\s.*, (%zmm\d+)$", loop, flags=re.M)))

    loop = max(re.split(r"^\.LBB\w+:|^\s+j\w+\s", assembly, flags=re.M), key=registers)
    assert registers(loop) == 24
    assert not re.search(r"%zmm.*\(%r[sb]p\)|\(%rsp\).*%zmm", loop), "sums spill to the stack"
