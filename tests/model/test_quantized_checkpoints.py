"""Quantized safetensors give the logits that transformers computes from the dequantized weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from phasesplit.core.errors import StartupError
from phasesplit.core.sharding import Shard
from phasesplit.kernels.quantized_weight import QuantizedWeight
from phasesplit.model.config import read_config
from phasesplit.model.formats import open_weights
from phasesplit.model.formats.bit_packing import unpack_columns, unpack_rows
from phasesplit.model.formats.dummy import open_dummy
from phasesplit.model.vision import VisionEncoder
from phasesplit.model.weights import canonical_name
from tests.support.models.back_ends import BACK_ENDS
from tests.support.models.checkpoints import (
    FAMILIES,
    Checkpoint,
    edit_json,
    random_prompt,
    write_checkpoint,
)
from tests.support.models.configs import CONFIGS
from tests.support.models.forward import Forward
from tests.support.models.quantized import (
    PROJECTIONS,
    awq,
    compressed,
    compressed_config,
    fp8,
    gptq,
    mxfp4,
    pack,
    quantize,
)
from tests.support.models.vision import picture, write_gemma

CPU = torch.device("cpu")
DOWN = "model.layers.1.mlp.down_proj"
WEIGHTS = "model.safetensors"
_FLOAT = {"type": "float", "strategy": "block", "block_structure": [16, 32]}
# The tiny model's sizes are 64 and 96, so blocks of 40 and groups of 64 end short.
FORMATS = {
    "fp8 block": fp8(
        {"quant_method": "fp8", "weight_block_size": [40, 64]}, (40, 64), "weight_scale_inv"
    ),
    "fp8 tensor": fp8({"quant_method": "fp8", "weight_block_size": None}, (None, None)),
    "fbgemm_fp8": fp8({"quant_method": "fbgemm_fp8"}, (1, None)),
    "float-quantized": fp8(compressed_config("float-quantized", _FLOAT), (16, 32)),
    "W4A16": compressed(),
    "W4A16 asymmetric": compressed(group=64, symmetric=False),
    "W4A16 actorder": compressed(act_order=True),
    "W8A16": compressed(8, None, symmetric=False),
    "W8A8": compressed(8, None, packed=False),
    "W4A8 asymmetric": compressed(symmetric=False, packed=False),
    "awq": awq(),
    "gptq": gptq(),
    "gptq desc_act": gptq(group=64, symmetric=False, act_order=True),
    "gptq v2": gptq(symmetric=False, is_v2=True),
    "gptq 8 bits": gptq(8, None, symmetric=False),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), num_hidden_layers=2).folder


@pytest.fixture
def write(plain, tmp_path):
    """Writes the quantized checkpoint, beside a folder named `dequantized`."""

    def write(quantization, names=PROJECTIONS):
        source = shutil.copytree(plain, tmp_path / "dequantized")
        return quantize(source, tmp_path / "quantized", quantization, names)

    return write


def assert_logits_of_dequantized(folder):
    prompt = random_prompt(20)
    actual = Forward(folder, BACK_ENDS["reference"]()).logits(prompt)
    expected = Checkpoint(folder.with_name("dequantized")).logits(prompt)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def opened(folder, shard=None):
    return open_weights(str(folder), folder, shard)


def read_down(weights):
    return weights.read_matrix("layers.1.mlp.down_proj.weight", 64, 96)


def digest(folder, shard=None):
    read_down(weights := opened(folder, shard))
    return weights.digest()


def edit_tensor(folder, name, change):
    """A change that returns None removes the tensor."""
    tensors = {k: each.clone() for k, each in load_file(folder / WEIGHTS).items()}
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, folder / WEIGHTS)


def with_first(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_logits_of_its_dequantized_weights(write, name):
    assert_logits_of_dequantized(write(FORMATS[name], f"{PROJECTIONS}|lm_head"))


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("mixtral", gptq()),
        ("granitemoe", FORMATS["fp8 tensor"]),
        ("qwen3_5_moe", awq()),
        ("gemma4 with experts", FORMATS["W4A16 asymmetric"]),
        ("gemma4 with experts", FORMATS["fp8 block"]),
    ],
)
def test_experts_and_hybrids(tmp_path, family, quantization):
    source = write_checkpoint(tmp_path / "dequantized", **FAMILIES[family]).folder
    assert_logits_of_dequantized(quantize(source, tmp_path / "quantized", quantization))


@pytest.mark.parametrize("suffix", ["weight_scale", "weight.weight_scale"])
def test_granites_fused_experts_are_found_under_either_name(suffix):
    name = canonical_name(f"model.layers.0.block_sparse_moe.input_linear.{suffix}")
    assert name == "layers.0.mlp.experts.gate_up_proj.weight_scale"


def test_gpt_oss_in_mxfp4(tmp_path):
    settings = FAMILIES["gpt_oss"] | {"intermediate_size": 96}
    source = write_checkpoint(tmp_path / "dequantized", **settings).folder
    assert_logits_of_dequantized(quantize(source, tmp_path / "quantized", mxfp4(), "_proj$"))


def test_fused_experts_whose_gate_and_up_have_a_scale_each(tmp_path):
    config, write_one = FORMATS["fp8 tensor"]

    def write(weight):
        stored, values = write_one(weight.unflatten(1, (2, -1)))
        return stored | {"weight": stored["weight"].flatten(1, 2)}, values.flatten(1, 2)

    source = write_checkpoint(tmp_path / "dequantized", **FAMILIES["granitemoe"]).folder
    assert_logits_of_dequantized(
        quantize(source, tmp_path / "quantized", (config, write), "input_linear")
    )


def test_config_groups_and_ignored_modules_mix_within_a_merged_matrix(write):
    formats = [FORMATS[name] for name in ("W4A16", "W8A16", "W4A16 asymmetric")]
    groups = (config["config_groups"]["group_0"]["weights"] for config, _ in formats)
    writers = iter([write_one for _, write_one in formats] * 5)
    config = compressed_config("pack-quantized", *groups)
    names = rf"^(?!.*1\.self_attn\.k_proj).*{PROJECTIONS}"
    assert_logits_of_dequantized(write((config, lambda weight: next(writers)(weight)), names))


@pytest.mark.parametrize(
    ("name", "code_type", "group_size", "has_offsets"),
    [
        ("gptq", "int4", 32, False),
        ("awq", "int4", 32, True),
        ("W4A8 asymmetric", "int4", 32, True),
        ("W8A8", "int8", 96, False),
        ("fp8 block", "fp8", 64, False),
    ],
)
def test_a_matrix_keeps_its_small_form(write, name, code_type, group_size, has_offsets):
    weight = read_down(opened(write(FORMATS[name])))
    assert (weight.code_type, weight.group_size) == (code_type, group_size)
    assert (weight.offsets is not None, weight.input_order) == (has_offsets, None)


@pytest.mark.parametrize("bits", [4, 8])
def test_unpacking_undoes_packing_over_several_chunks(bits):
    codes = torch.randint(2**bits, (2, 523, 515), dtype=torch.uint8)
    assert unpack_columns(pack(codes, bits), bits, 515).equal(codes)
    assert unpack_rows(pack(codes.mT, bits).mT, bits, 523).equal(codes)


def test_a_quantized_vision_tower_gives_transformers_embeddings(tmp_path):
    model = write_gemma(source := tmp_path / "dequantized")
    folder = quantize(source, tmp_path / "quantized", awq(16))
    pixels = model.inputs(picture())["pixel_values"]
    encoder = VisionEncoder(folder, read_config(folder).vision, opened(folder), CPU, torch.float32)
    with torch.no_grad():
        expected = model.reference.get_image_features(pixels).pooler_output[0]
    assert any("encoder" in name and "qweight" in name for name in load_file(folder / WEIGHTS))
    torch.testing.assert_close(encoder.embed(pixels[0], lambda: 1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gptq desc_act", "W4A16 asymmetric", "fp8 block"])
def test_the_digest_covers_every_tensor_and_is_the_same_at_any_degree(write, name):
    digests = [digest(folder := write(FORMATS[name]))]
    assert sum(digest(folder, Shard(rank, 3)) for rank in range(3)) == digests[0]
    for stored in [each for each in load_file(folder / WEIGHTS) if each.startswith(DOWN)]:
        edit_tensor(folder, stored, lambda tensor: tensor[[*range(1, len(tensor)), 0]])
        digests.append(digest(folder))
    assert len(set(digests)) == len(digests) > 2


def test_tensors_that_are_never_read_count_once_in_the_digest(plain):
    def term(shard):
        (weights := opened(plain, shard)).add_to_digest(("layers.",))
        return weights.digest()

    assert term(Shard(0, 2)) + term(Shard(1, 2)) == term(Shard()) != 0


def test_the_fingerprint_tells_gptqs_two_formats_apart(tmp_path):
    v1, v2 = (configured(tmp_path, gptq(is_v2=each)[0]).fingerprint() for each in (False, True))
    assert [name for name in v1 if v1[name] != v2[name]] == ["checkpoint_quantization"]


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("fp8 block", "weight_scale_inv", lambda _: None, "lack .*down_proj.weight_scale_inv"),
        ("fp8 block", "weight_scale_inv", lambda t: t[:1], r"shape \(1, 2\).*implies \(2, 2\)"),
        ("fp8 block", "weight_scale_inv", with_first(torch.inf), "inv has a scale that is inf"),
        ("fp8 block", "weight_scale_inv", lambda t: (t + 255).byte(), "infinite or NaN"),
        ("fp8 block", "weight", with_first(torch.nan), "weight has a weight that is NaN"),
        ("fp8 block", "weight", with_first(-torch.nan), "weight has a weight that is NaN"),
        ("fp8 block", "weight", lambda t: t.to(torch.float8_e5m2), "stored as float8_e5m2"),
        ("fp8 block", "weight", lambda t: t.bfloat16(), "stored as bfloat16"),
        ("fp8 block", "weight", lambda t: t.view(torch.int8), "int8, but config.json describes"),
        ("awq", "scales", with_first(torch.nan), "scales has a scale that is infinite or NaN"),
        ("awq", "scales", lambda t: t.T, r"scales has the shape \(64, 3\).*implies \(3, 64\)"),
        ("awq", "scales", lambda t: t.flatten(), r"scales has the shape \(192,\)"),
        ("awq", "scales", lambda t: t.int(), "scales is stored as int32"),
        ("awq", "qzeros", lambda _: None, "lack layers.1.mlp.down_proj.qzeros"),
        ("awq", "qweight", lambda _: None, "lack layers.1.mlp.down_proj.weight"),
        ("gptq", "qweight", lambda t: t[:-1], r"qweight has the shape \(11, 64\)"),
        ("gptq desc_act", "g_idx", lambda _: None, "lack layers.1.mlp.down_proj.g_idx"),
        ("gptq desc_act", "g_idx", with_first(99), "g_idx does not divide .* groups of 64"),
        ("W4A16", "weight_scale", lambda _: None, "lack layers.1.mlp.down_proj.weight_scale"),
        ("W4A16 asymmetric", "weight_zero_point", lambda _: None, "lack .*weight_zero_point"),
    ],
)
def test_a_damaged_tensor_is_named(write, name, suffix, change, message):
    edit_tensor(folder := write(FORMATS[name]), f"{DOWN}.{suffix}", change)
    with pytest.raises(StartupError, match=message):
        read_down(opened(folder))


def test_a_truncated_file_is_named(write):
    file = write(awq()) / WEIGHTS
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
        opened(file.parent)


@pytest.mark.parametrize("name", ["awq", "W4A16", "W8A8", "fp8 tensor"])
def test_quantized_weights_without_their_config_are_refused(write, name):
    edit_json((folder := write(FORMATS[name])) / "config.json", quantization_config=...)
    with pytest.raises(StartupError, match=r"down_proj\.weight.*quantization_config"):
        read_down(opened(folder))


def configured(folder, quantization, model="llama-3-8b"):
    """Read a published config with this quantization. There are no weights to read."""
    shutil.copy(CONFIGS / model / "config.json", folder)
    edit_json(folder / "config.json", quantization_config=quantization)
    return read_config(folder)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' are not supported. Use one of: fp8"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "modelopt"}, "'modelopt'"),
        (awq()[0] | {"version": "gemv"}, "awq .* version set to 'gemv'.*must be gemm"),
        (awq()[0] | {"group_size": 0}, "group_size set to 0"),
        (gptq(3)[0], "gptq .* bits set to 3.*must be 4 or 8"),
        (gptq()[0] | {"dynamic": {".*mlp.*": {"bits": 2}}}, "bits set to 2"),
        (gptq()[0] | {"checkpoint_format": "marlin"}, "'marlin'"),
        (gptq()[0] | {"rotation": "hadamard"}, "rotations"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive integers"),
        (compressed(2)[0], "num_bits set to 2"),
        (compressed()[0] | {"format": "marlin-24"}, "'marlin-24'"),
        (compressed()[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "24-bitmask spar"),
        (compressed()[0] | {"transform_config": {"config_groups": {"R1": {}}}}, "transforms"),
        (compressed()[0] | {"config_groups": [1]}, "wrong type"),
        ("awq", "wrong type"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name_from_the_config(tmp_path, quantization, message):
    with pytest.raises(StartupError, match=message):
        configured(tmp_path, quantization)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        ("mixtral-8x7b", "gptq desc_act", "activation order.*experts"),
        ("gemma-4-26b-a4b", "W4A16 actorder", "activation order.*experts"),
        ("gpt-oss-20b", "awq", "gpt-oss .* not in awq"),
    ],
)
def test_a_format_that_experts_cannot_use_is_refused(tmp_path, model, name, message):
    with pytest.raises(StartupError, match=message):
        configured(tmp_path, FORMATS[name][0], model)


@pytest.mark.parametrize(
    ("model", "quantization", "name", "bits", "billions"),
    [
        ("llama-3-8b", awq(128)[0], "awq int4", 4.25, 6.98),
        ("llama-3-8b", gptq(8, None)[0], "gptq int8", 8, 6.98),
        ("llama-3-8b", compressed()[0], "compressed-tensors int4", 4.5, 6.98),
        ("ministral-3-3b", {"quant_method": "fp8"}, "fp8", 8, 3.03),
        ("gpt-oss-20b", mxfp4()[0], "mxfp4", 4.5, 19.11),
    ],
)
def test_the_config_has_the_name_and_size(tmp_path, model, quantization, name, bits, billions):
    found = (config := configured(tmp_path, quantization, model)).checkpoint_quantization
    assert (found.name, found.bits_per_weight) == (name, bits)
    assert config.quantized_parameters / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("quantization", [awq(), FORMATS["W8A8"], FORMATS["fp8 block"], mxfp4()])
def test_dummy_weights_have_the_format_and_keep_activations_steady(tmp_path, quantization):
    found = configured(tmp_path, quantization[0]).checkpoint_quantization
    first, second = (
        open_dummy(found, CPU).read_matrix("layers.0.mlp.experts.down_proj", 2, 64, 256)
        for _ in range(2)
    )
    assert first.code_type == found.schemes[0].code_type
    assert first.dequantize().equal(second.dequantize())
    assert 0.7 < first.dequantize().std() * 256**0.5 < 1.5
    embeddings = open_dummy(found, CPU).read_matrix("embed_tokens.weight", 8, 8)
    assert not isinstance(embeddings, QuantizedWeight)
