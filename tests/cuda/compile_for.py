"""Compiles the kernels for a GPU that need not exist, and prints what each one needs as JSON.

    python -m tests.cuda.compile_for CAPABILITY SHARED_MEMORY_BYTES DTYPE CASE...

A case is MODEL:LAYER, or weights:FORM or experts:FORM for quantized matrices, or fp8-kv:HEAD_SIZE.
The back end launches them as usual, so they are specialised exactly as in serving.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from phasesplit.core.activations import Activation
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_io import SamplingRow
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.startup import kernel_check
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from phasesplit.kernels.interface import Experts
from phasesplit.model.config import read_config
from tests.cuda.quantized import FORMS
from tests.support.models.configs import reshaped
from tests.support.models.fp8_kv import random_step, run_attention

VOCABULARY = 262_144


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in ptx,
        "pipelined": "cp.async.cg" in ptx,
    }


def launch_layer(kernels, model, layer):
    """Like the other cases, this yields between what start-up launches and what requests do."""
    config = reshaped(read_config(Path("configs", model)), int(layer))
    for spans in kernel_check.GPU_SPANS:
        list(kernel_check.kernel_results(kernels, config, spans))
    yield
    for spans in (((0, 1),), ((0, 2),), ((5, 1), (0, 256)), ((0, 1),) * 16 + ((200, 56),)):
        list(kernel_check.kernel_results(kernels, config, spans))


def launch_weights(kernels, _, form):
    matrix = kernels.pack(FORMS[form].random(32, 1024), None)
    kernels.embed(torch.zeros(4).int(), matrix)
    yield
    kernels.embed(torch.zeros(4).int()[3:], matrix)
    for tokens in (2, 16, 64, 65, 528):
        kernels.linear(torch.zeros(tokens, 1024, dtype=kernels.dtype), matrix)


def launch_experts(kernels, _, form):
    matrices = (kernels.pack_experts(FORMS[form].random(4, n, 256), None) for n in (512, 256))
    experts = Experts(4, *matrices, Activation.SILU)

    def launch(tokens):
        x, ids = torch.zeros(tokens, 256, dtype=kernels.dtype), torch.zeros(tokens, 1).int()
        kernels.run_experts(x, ids.float(), ids, experts)

    launch(2), launch(65)
    yield
    launch(1), launch(256)


def launch_fp8_kv(kernels, _, head_size):
    run_attention(kernels, *random_step(((9, 1), (3, 5)), 8, 2, int(head_size)), 8)
    yield
    run_attention(kernels, *random_step(((0, 16), (0, 32)), 8, 2, int(head_size)), 8)


LAUNCHERS = {"weights": launch_weights, "experts": launch_experts, "fp8-kv": launch_fp8_kv}


def main(capability, shared_bytes, dtype, *cases):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    gpu = Gpu(132, int(shared_bytes), int(capability))
    kernels = CudaKernels(torch.device("cpu"), getattr(torch, dtype), gpu)
    late = 0
    for name, argument in (each.split(":") for each in cases):
        launches = LAUNCHERS.get(name, launch_layer)(kernels, name, argument)
        next(launches)
        at_start_up = len(compiled)
        list(launches)
        late += len(compiled) - at_start_up
    logits = torch.empty(1, VOCABULARY, dtype=kernels.dtype)
    for sampling in (SamplingParams(1), SamplingParams(1, repetition_penalty=2)):
        CudaSampler(1)(logits.__getitem__, [SamplingRow(sampling, 0, 1, [0])], torch.zeros(1).int())
    print(json.dumps({"kernels": list(map(describe, compiled.values())), "compiled_late": late}))


if __name__ == "__main__":
    main(*sys.argv[1:])
