"""Compiles the kernels for a GPU that need not exist, and prints what each one needs as JSON.

    python -m tests.cuda.compile_for CAPABILITY SHARED_MEMORY_BYTES DTYPE MODEL:LAYER...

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

from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_io import SamplingRow
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.startup import kernel_check
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from phasesplit.model.config import read_config
from tests.support.models.configs import reshaped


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


def main(capability, shared_bytes, dtype, *layers):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    gpu = Gpu(132, int(shared_bytes), int(capability))
    kernels = CudaKernels(torch.device("cpu"), getattr(torch, dtype), gpu)
    late = 0
    for model, layer in (each.split(":") for each in layers):
        config = reshaped(read_config(Path("configs", model)), int(layer))
        for spans in kernel_check.GPU_SPANS:
            list(kernel_check.kernel_results(kernels, config, spans))
        at_start_up = len(compiled)
        for spans in (((0, 1),), ((0, 2),), ((5, 1), (0, 256)), ((0, 1),) * 16 + ((200, 56),)):
            list(kernel_check.kernel_results(kernels, config, spans))
        late += len(compiled) - at_start_up
    logits = torch.empty(1, config.vocab_size, dtype=kernels.dtype)
    for sampling in (SamplingParams(1), SamplingParams(1, repetition_penalty=2)):
        CudaSampler(1)(logits.__getitem__, [SamplingRow(sampling, 0, 1, [0])], torch.zeros(1).int())
    print(json.dumps({"kernels": list(map(describe, compiled.values())), "compiled_late": late}))


if __name__ == "__main__":
    main(*sys.argv[1:])
