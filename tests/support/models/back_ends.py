"""The kernel back ends that run on a CPU, and a comparison of their logits with transformers'."""

import torch

from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.reference import ReferenceKernels
from tests.support.models.checkpoints import random_prompt
from tests.support.models.forward import Forward

BACK_ENDS = {
    "cpu": lambda: CpuKernels(torch.float32),
    "reference": lambda: ReferenceKernels(torch.device("cpu"), torch.float32),
}


def assert_same_logits(checkpoint, kernels):
    prompt = random_prompt(100)
    actual = Forward(checkpoint, kernels).logits(prompt, chunk_tokens=33)
    torch.testing.assert_close(actual, checkpoint.logits(prompt), atol=2e-3, rtol=0)
