"""The kernels compile for real GPUs, fit them, and are all compiled by the end of start-up."""

import json
import os
import subprocess
import sys

import pytest

# NVIDIA's limits on one block's shared memory.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
KERNELS = {
    "add_norm",
    "norm_slices",
    "gate",
    "scale_queries",
    "rotate_and_store",
    "prefill",
    "decode",
    "_penalize_and_mask",
    "_choose",
}
EXPERT_KERNELS = {"choose_experts", "list_choices", "multiply_groups", "combine"}
HYBRID_KERNELS = {"convolve", "delta_rule", "gate_columns", "sigmoid_gate", "add"}
# Layers of published models, with heads of 64 to 512. Together they use every kernel.
LAYERS = ("gpt-oss-20b:0", "llama-3-8b:0", "qwen3.5-0.8b:0", "qwen3.5-0.8b:3", "gemma-4-e2b:4")
WIDEST_WINDOWED = "gemma-3-1b:0"
QUANTIZED_KERNELS = {"multiply_quantized", "dequantize_rows"}
# Together they have every type of code, and every kind of scaling.
QUANTIZED = ("weights:gptq", "weights:q6_k", "weights:fp8-rows", "experts:mxfp4", "fp8-kv:128")
PRODUCTS = ("prefill", "decode", "multiply_groups", "multiply_quantized")


def compile_and_check(capability, dtype, cases):
    """Return the names of the kernels."""
    arguments = map(str, (capability, SHARED_BYTES[capability], dtype, *cases))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.cuda.compile_for", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    result = json.loads(output)
    assert result["compiled_late"] == 0, "a request would wait for the compiler"
    for kernel in result["kernels"]:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        if dtype == "float32":
            continue  # It is for checking results, and has no use of the tensor cores.
        assert kernel["spilled_bytes"] <= 64, kernel
        if kernel["name"] in PRODUCTS:
            assert kernel["tensor_cores"], kernel
            assert kernel["pipelined"], kernel
    return {kernel["name"] for kernel in result["kernels"]}


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [*((each, "bfloat16") for each in (80, 86, 90)), (90, "float16"), (86, "float32")],
)
def test_every_kernel_compiles_and_fits(capability, dtype):
    layers = (WIDEST_WINDOWED, *(LAYERS if dtype == "bfloat16" else ()))
    expected = KERNELS | EXPERT_KERNELS | HYBRID_KERNELS if dtype == "bfloat16" else KERNELS
    assert compile_and_check(capability, dtype, layers) == expected


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_quantized_kernels_compile_and_fit(capability):
    names = compile_and_check(capability, "bfloat16", QUANTIZED)
    assert names >= {*QUANTIZED_KERNELS, *PRODUCTS, "rotate_and_store"}
    assert ("quantize_rows" in names) == (capability >= 89)
