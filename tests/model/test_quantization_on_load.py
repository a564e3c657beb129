"""`--quantization`: how weights are rounded, which are, and the model that results."""

from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import Quantization
from phasesplit.engine.startup.quantized_check import (
    QuantizedSamples,
    check_quantized_products,
)
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.quantized_weight import CodeType
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.formats.on_load import quantize_on_load
from phasesplit.model.formats.rounding import quantize
from phasesplit.model.weights import DummyWeights
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import EXPERT_FAMILIES, random_prompt, write_checkpoint
from tests.support.models.forward import Forward

CPU = torch.device("cpu")


def heavy_tailed(*shape):
    generator = torch.Generator().manual_seed(0)
    values, exponents = torch.randn(2, *shape, generator=generator)
    return values * (exponents / 2).exp() / 50


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Its experts are fused and transposed. With small weights, rounding errors do not grow."""
    options = EXPERT_FAMILIES["gpt_oss"] | {"initializer_range": 0.04}
    return write_checkpoint(tmp_path_factory.mktemp("gpt-oss"), **options)


def test_int4_has_less_error_than_q4_0_in_the_same_groups():
    weight, kind = heavy_tailed(600, 512), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = quantize(weight, CodeType.INT4)
    assert (ours.group_size, ours.codes.min(), ours.codes.max()) == (32, -8, 7)
    assert (ours.dequantize() - weight).norm() < 0.96 * (theirs - weight).norm()


def test_int8_is_within_half_a_step_in_experts_with_a_partial_group_and_a_row_of_zeros():
    weight = heavy_tailed(3, 131, 70).mT
    weight[1, 5] = 0
    errors = (quantize(weight, CodeType.INT8).dequantize() - weight).abs()
    for own, values in zip(errors.split(64, -1), weight.split(64, -1), strict=True):
        assert (own <= 0.52 * values.abs().amax(-1, keepdim=True) / 127).all()


def test_fp8_rounds_as_torch_does():
    weight = heavy_tailed(50, 1000) * 2.0 ** -(torch.arange(1000) % 20)  # Many are subnormal.
    weight[7] = 0
    ours = quantize(weight, CodeType.FP8)
    largest = weight.abs().amax(1, keepdim=True)
    torch.testing.assert_close(ours.scales * 448, largest, rtol=2**-8, atol=1e-19)
    assert ours.codes.equal((weight / ours.scales).to(torch.float8_e4m3fn).view(torch.int8))


@pytest.mark.parametrize(
    ("name", "code_type"),
    [
        ("layers.0.mlp.down_proj.weight", "int4"),
        ("layers.0.mlp.shared_expert.gate_proj.weight", "int4"),
        ("embed_tokens.weight", "int8"),
        ("lm_head.weight", "int8"),
        ("layers.0.mlp.router.weight", None),
        ("layers.0.router.proj.weight", None),
        ("layers.0.mlp.shared_expert_gate.weight", None),
        ("layers.0.linear_attn.in_proj_a.weight", None),
    ],
)
def test_sensitive_matrices_keep_more_bits(name, code_type):
    weight = quantize_on_load(DummyWeights(CPU), "int4").read_matrix(name, 4, 64)
    assert getattr(weight, "code_type", None) == code_type


def test_a_quantized_checkpoint_is_refused():
    weights = quantize_on_load(quantize_on_load(DummyWeights(CPU), "fp8"), "int4")
    with pytest.raises(StartupError, match=r"int4 needs an unquantized .* up\.weight is in fp8"):
        weights.read_matrix("up.weight", 4, 64)


@pytest.mark.parametrize("method", ["int8", "int4", "fp8"])
def test_the_cpu_kernels_pass_the_check_and_follow_the_reference(gpt_oss, method):
    kernels, prompt = CpuKernels(torch.float32), random_prompt(40)
    samples = QuantizedSamples()
    forward = Forward(gpt_oss, kernels, quantization=method, on_matrix=samples.add)
    kinds = {(each.code_type, len(each.shape)) for each in samples}
    assert kinds == {("int8", 2), (method, 2), (method, 3)}
    check_quantized_products(kernels, samples)
    reference = Forward(gpt_oss, ReferenceKernels(CPU, torch.float32), quantization=method)
    expected = reference.logits(prompt)
    errors = (forward.logits(prompt) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.03  # Rounded inputs now and then change a token's experts.


@pytest.mark.parametrize(
    ("shape", "name"), [((90, 96), "matrix product"), ((3, 90, 96), "experts")]
)
def test_the_check_names_a_product_that_takes_the_wrong_scales(shape, name):
    class Wrong(CpuKernels):
        def pack(self, weight, bias):
            if not isinstance(weight, torch.Tensor):
                weight = weight.map(lambda each: each.flip(-1) if each.shape[-1] == 3 else each)
            return super().pack(weight, bias)

    with pytest.raises(StartupError, match=f"The int4 {name} kernel is wrong"):
        check_quantized_products(
            Wrong(torch.float32), [quantize(heavy_tailed(*shape), CodeType.INT4)]
        )


def test_a_stored_head_that_equals_the_embeddings_is_packed_once(tmp_path):
    checkpoint = write_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors = load_file(file := checkpoint.folder / "model.safetensors")
    for factor, copies in ((1, 1), (2, 2)):
        save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, file)
        kernels = ReferenceKernels(CPU, torch.float32)
        with mock.patch.object(kernels, "pack", wraps=kernels.pack) as pack:
            Forward(checkpoint, kernels, quantization="int4")
        assert sum(call.args[0].code_type == "int8" for call in pack.call_args_list) == copies


def test_a_split_server_returns_the_logprobs_of_the_quantized_model(tiny):
    prompt = random_prompt(70)
    with FixedSplit(tiny, quantization=Quantization.INT4) as cluster:
        reply = cluster.client.generate(prompt, max_tokens=20, seed=1, logprobs=0)
    assert reply.route.kv_bytes > 0
    tokens, scores = prompt + reply.token_ids, [each.logprob for each in reply.logprobs]
    for method in ("int4", None):
        logits = Forward(tiny, CpuKernels(torch.float32), quantization=method).logits(tokens)
        expected = logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(scores)), reply.token_ids]
        assert np.allclose(scores, expected, rtol=0, atol=1e-5) == bool(method)


def test_the_check_accepts_a_row_that_is_too_small_for_float16():
    weight = heavy_tailed(90, 96)
    weight[5] *= 1e-6
    sample = quantize(weight, CodeType.INT8)
    check_quantized_products(ReferenceKernels(CPU, torch.float16), [sample])
