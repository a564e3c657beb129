"""The kernels compile for real GPUs, fit them, and are all compiled by the end of start-up."""

import json
import os
import subprocess
import sys

import pytest

# NVIDIA's limits on one block's shared memory.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
KERNELS = {
    "add_norm",
    "norm_slices",
    "gate",
    "rotate_and_store",
    "prefill",
    "decode",
    "join_shares",
}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_in_bfloat16_and_fits(capability):
    arguments = map(str, (capability, SHARED_BYTES[capability], "bfloat16", 64, 128, 256))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.cuda.compile_for", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    result = json.loads(output)
    assert {kernel["name"] for kernel in result["kernels"]} == KERNELS
    assert result["compiled_late"] == 0, "a request would wait for the compiler"
    for kernel in result["kernels"]:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= 64, kernel
        if kernel["name"] in ("prefill", "decode"):
            assert kernel["tensor_cores"], kernel
            assert kernel["pipelined"], kernel
