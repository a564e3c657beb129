"""The AVX-512 bf16 path, as far as it can be checked on a processor that may lack it."""

import os
import platform
import re
import subprocess
import sys

import pytest

COMPILE = """
from numba import float32, int64, uint16
from phasesplit.kernels.cpu import jit, linear

assert jit.HAS_BF16_DOT
signature = (uint16[:, ::1], uint16[:, :, :, ::1], float32[:, ::1], int64, int64)
linear.multiply.compile(signature)
print(linear.multiply.inspect_asm(signature))
"""


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernel_tests_pass_with_the_instruction_emulated(tmp_path):
    plugin = "tests.support.emulate_avx512"
    arguments = ["-m", "pytest", "-p", plugin, "tests/test_cpu_kernels.py", "-k", "dot"]
    summary = python(*arguments, XDG_CACHE_HOME=str(tmp_path)).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM here has no x86 target")
def test_the_full_tile_compiles_to_24_dot_products_in_registers(tmp_path):
    assembly = python(
        "-c",
        COMPILE,
        XDG_CACHE_HOME=str(tmp_path),
        NUMBA_CPU_NAME="cooperlake",
        NUMBA_CPU_FEATURES="+avx512f,+avx512bf16",
    )
    loop = max(
        re.split(r"^\.LBB\w+:", assembly, flags=re.M), key=lambda part: part.count("vdpbf16ps")
    )
    loop = re.split(r"^\s+j\w+\s", loop, flags=re.M)[0]
    assert len(set(re.findall(r"vdpbf16ps\s.*, (%zmm\d+)$", loop, flags=re.M))) == 24
    assert not re.search(r"%zmm.*\(%r[sb]p\)|\(%rsp\).*%zmm", loop), "sums spill to the stack"
