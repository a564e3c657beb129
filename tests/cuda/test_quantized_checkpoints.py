"""A whole quantized checkpoint through the loader and the Triton kernels."""

import torch

from tests.cuda.test_kernels import kernels_for
from tests.support.models import quantized
from tests.support.models.checkpoints import FAMILIES, random_prompt, write_checkpoint
from tests.support.models.forward import Forward


def test_awq_experts_give_the_logits_of_their_dequantized_weights(tmp_path):
    shape = {"num_hidden_layers": 1, "intermediate_size": 64}
    plain = write_checkpoint(tmp_path / "plain", **FAMILIES["mixtral"] | shape)
    quantized.quantize(plain.folder, tmp_path / "awq", quantized.awq())
    prompt = random_prompt(9)
    actual = Forward(tmp_path / "awq", kernels_for(torch.float32)).logits(prompt)
    torch.testing.assert_close(actual, plain.logits(prompt), atol=2e-3, rtol=0)
