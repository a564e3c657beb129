"""Quantizes tiny models with each format's own tool. It runs in `.venv-formats`.

Usage: writers.py FOLDER TOOL [CASE...]. Each case gets a folder with its checkpoint, and with the
logits that transformers computes in float32 from the weights as the tool dequantizes them.
"""

import copy
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.formats_by_tool.cases import CASES, PROMPT, REFERENCE_FILE, SIZES
from tests.support.models.checkpoints import (
    FAMILIES,
    REAL_MODEL,
    edit_json,
    random_prompt,
    write_checkpoint,
    write_tokenizer,
)

CALIBRATION = [random_prompt(128, seed) for seed in range(8)]
EXPERT_WEIGHTS = ("w1.weight", "w2.weight", "w3.weight", "put_linear.weight")


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def llmcompressor(source, folder, method="rounding", ignore=(), fused=False, **recipe):
    """The whole tool, from calibration to saving. compressed-tensors decompresses it."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import disable_quantization
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import repack_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, tokenizer = load(source), AutoTokenizer.from_pretrained(source)
    modifier = GPTQModifier if method == "gptq" else QuantizationModifier
    targets = {"targets": "Linear"} if "scheme" in recipe else {}
    data = Dataset.from_dict({"input_ids": CALIBRATION, "attention_mask": [[1] * 128] * 8})
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=modifier(ignore=["lm_head", *ignore], **targets, **recipe),
        **({} if source == REAL_MODEL else {"dataset": data, "num_calibration_samples": 8}),
    )
    if fused:
        (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
        saved = repack_moe(copy.deepcopy(model))
        type(saved).save_pretrained(saved, folder)
        compressor.update_config(folder)
    else:
        model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return model.apply(disable_quantization).float()  # Activations are not quantized.


def gptqmodel(source, folder, **settings):
    """The whole tool, from calibration to saving. It loads and dequantizes its own files."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, pack_impl="original", **settings)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    data = [{"input_ids": each, "attention_mask": [1] * len(each)} for each in CALIBRATION]
    model.quantize(data, backend=BACKEND.GPTQ_TORCH)
    model.save(str(folder))
    loaded = GPTQModel.load(
        str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16
    ).model
    weights = {}
    for name, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[f"{name}.weight"] = type(module).dequantize_weight(module).T
    return with_weights(source, folder, weights)


def autoawq(source, folder, group_size):
    """Its rounding, packing, config and dequantizer. Its search for scales is left out."""
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    tensors, weights = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("_proj.weight", *EXPERT_WEIGHTS))]:
        weight = tensors.pop(name)
        size = weight.shape[1] if group_size == -1 else group_size
        quantizer = SimpleNamespace(group_size=size, w_bit=4, zero_point=True)
        linear = torch.nn.Linear(*weight.T.shape, bias=False)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, weight)
        packed = WQLinear_GEMM.from_linear(
            linear, 4, size, False, scales.T.contiguous(), zeros.T.contiguous()
        )
        tensors |= packed.state_dict(prefix=name.removesuffix("weight"))
        weights[name] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, size
        ).T
    save(source, folder, tensors, AwqConfig(q_group_size=group_size).to_transformers_dict())
    return with_weights(source, folder, weights)


def transformers_fp8(source, folder, **settings):
    """Its quantizing step and its config. It loads and dequantizes the checkpoint itself."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(**settings)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = load_file(source / "model.safetensors")
    suffixes = ("_proj.weight", "_qkv.weight", "_z.weight", "_proj", *EXPERT_WEIGHTS)
    tensors |= quantize.convert({k: v for k, v in tensors.items() if k.endswith(suffixes)})
    save(source, folder, tensors, config.to_dict())
    if not any(name.endswith("_proj") for name in tensors):
        return load(folder)
    # On a CPU, loading drops the scales of experts that are stored fused.
    dequantize = Fp8Dequantize(None)._dequantize_one
    names = [name for name in tensors if f"{name}_scale_inv" in tensors]
    weights = {name: dequantize(tensors[name], tensors[f"{name}_scale_inv"]) for name in names}
    return with_weights(source, folder, weights)


def torchao_mxfp4(source, folder):
    """torchao's MXFP4, in gpt-oss's layout. transformers loads and dequantizes the checkpoint."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers import Mxfp4Config

    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        scales, data = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{name}_blocks"] = data.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(torch.uint8).reshape(*data.shape[:2], -1)
    save(source, folder, tensors, Mxfp4Config().to_dict())
    return load(folder, quantization_config=Mxfp4Config(dequantize=True)).float()


def compressed_tensors_with_act_order(source, folder, **settings):
    """An older release's packing and dequantizer. The newest no longer writes a group index."""
    sys.path.insert(0, str(Path(sys.prefix) / "older"))
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils import calculate_qparams

    args, compressor = QuantizationArgs(**settings), PackedQuantizationCompressor()
    tensors, weights = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        groups = weight[:, order].unflatten(1, (-1, args.group_size))
        scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), args)
        g_idx = (order.argsort() // args.group_size).int()
        stored = {"weight_scale": scale, "weight_g_idx": g_idx} | compressor.compress_weight(
            weight, scale, args, zero_point=zero_point, g_idx=g_idx
        )
        tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
        weights[name] = compressor.decompress_weight(stored, args)
    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    save(source, folder, tensors, config | {"config_groups": {"group_0": group}})
    return with_weights(source, folder, weights)


def save(source, folder, tensors, quantization_config):
    folder.mkdir()
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    edit_json(folder / "config.json", quantization_config=quantization_config)


def with_weights(source, folder, weights):
    """The source model with these weights, and the other tensors as the tool stored them."""
    tensors = load_file(path := source / "model.safetensors")
    assert weights
    assert weights.keys() <= tensors.keys()
    stored = load_file(folder / "model.safetensors") | weights
    save_file({name: stored[name].float().contiguous() for name in tensors}, path)
    return load(source)


def write_case(root, tool, name):
    settings, source = dict(CASES[tool][name]), root / "sources" / name
    if (family := settings.pop("family", None)) == REAL_MODEL:
        source = REAL_MODEL
    else:
        write_checkpoint(source, **FAMILIES.get(family, {}) | SIZES | settings.pop("sizes", {}))
        write_tokenizer(source)
    reference = globals()[tool](source, root / name, **settings)
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT])).logits[0]
    save_file({"logits": logits}, root / name / REFERENCE_FILE)


if __name__ == "__main__":
    root, tool, *names = sys.argv[1:]
    for name in names or CASES[tool]:
        try:
            write_case(Path(root), tool, name)
        except Exception:  # The other cases can still be checked.
            (Path(root) / f"{name}.error").write_text(traceback.format_exc())
