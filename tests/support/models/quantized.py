"""Quantized copies of tiny checkpoints, written from each format's definition.

A format is a config and a function of a matrix. The function returns the tensors to store, by their
suffixes, and the weights that they stand for. `make check-formats` uses the formats' own tools.
"""

import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models.checkpoints import edit_json

PROJECTIONS = r"layers\..*(_proj|_qkv|_z|\.w\d|put_linear|\.fc\d)(\.weight)?$"


def pack(codes, bits, order=None):
    """Pack unsigned codes into int32 along the last dimension, the first in the lowest bits."""
    per_word = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word))
    codes = codes.unflatten(-1, (-1, per_word))[..., order or slice(None)]
    return (codes << bits * torch.arange(per_word)).sum(-1).to(torch.int32)


def _integers(weight, bits, group, symmetric, act_order=False):
    """Random unsigned codes, zero points and scales, each column's group, and the weights."""
    inputs, middle = weight.shape[-1], 2 ** (bits - 1)
    seeded = torch.Generator().manual_seed(inputs)  # Matrices with one input share its order.
    columns = torch.randperm(inputs, generator=seeded) if act_order else torch.arange(inputs)
    groups = (columns // (group or inputs)).int()
    shape = (*weight.shape[:-1], int(groups.max()) + 1)
    scales = ((0.5 + torch.rand(shape)) * weight.std() / middle).half()
    zeros = torch.full(shape, middle) if symmetric else torch.randint(2 * middle, shape)
    codes = torch.randint(2 * middle, weight.shape)
    return codes, zeros, scales, groups, (codes - zeros[..., groups]) * scales.float()[..., groups]


def _gptq(weight, bits, group, symmetric, act_order, is_v2):
    codes, zeros, scales, groups, values = _integers(weight, bits, group, symmetric, act_order)
    qzeros = pack(zeros.T, bits) - (0 if is_v2 else pack(torch.ones_like(zeros.T), bits))
    stored = {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    return stored, values


def gptq(bits=4, group=32, symmetric=True, act_order=False, is_v2=False):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric}
    config |= {"desc_act": act_order, "checkpoint_format": "gptq_v2" if is_v2 else "gptq"}
    return config, lambda weight: _gptq(weight, bits, group, symmetric, act_order, is_v2)


def awq(group=32):
    def write(weight):
        codes, zeros, scales, _, values = _integers(weight, 4, group, False)
        interleave = partial(pack, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        stored = {"qweight": interleave(codes.T), "qzeros": interleave(zeros.T), "scales": scales.T}
        return stored, values

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, write


def compressed(bits=4, group=32, symmetric=True, act_order=False, packed=True):
    def write(weight):
        codes, zeros, scales, groups, values = _integers(weight, bits, group, symmetric, act_order)
        middle, stored = 2 ** (bits - 1), {"weight_scale": scales}
        if packed:
            stored |= {"weight_packed": pack(codes, bits)}
            zeros = pack(zeros.mT, bits).mT
        else:
            stored |= {"weight": (codes - middle).to(torch.int8)}
            zeros = (zeros - middle).to(torch.int8)
        stored |= {} if symmetric else {"weight_zero_point": zeros}
        return stored | ({"weight_g_idx": groups} if act_order else {}), values

    weights = {"num_bits": bits, "symmetric": symmetric, "group_size": group}
    weights |= {"strategy": "group" if group else "channel", "actorder": act_order and "group"}
    return compressed_config("pack-quantized" if packed else "int-quantized", weights), write


def compressed_config(stored_as, *weights):
    groups = {f"group_{index}": {"weights": each} for index, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


def fp8(config, block, suffix="weight_scale"):
    """A block's side of None is the whole matrix's."""

    def write(weight):
        *experts, outputs, inputs = weight.shape
        rows = torch.arange(outputs) // (block[0] or outputs)
        columns = torch.arange(inputs) // (block[1] or inputs)
        scales = (0.5 + torch.rand(*experts, rows[-1] + 1, columns[-1] + 1)) / 64
        spread = scales[..., rows, :][..., columns]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        scales = scales.squeeze((-2, -1)) if block == (None, None) else scales
        return {"weight": codes, suffix: scales}, codes.float() * spread

    return config, write


def mxfp4():
    def write(weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"weight_blocks": blocks, "weight_scales": scales}, values

    return {"quant_method": "mxfp4"}, write


def quantize(source, folder, quantization, names=PROJECTIONS):
    """Write a quantized copy of `source`, and give `source` the dequantized weights."""
    config, write = quantization
    shutil.copytree(source, folder)
    plain, stored = load_file(source / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in plain.items():
        if not re.search(names, name):
            stored[name] = weight
            continue
        tensors, plain[name] = write(weight)
        for suffix, tensor in tensors.items():
            # Fused experts are not modules: they have `down_proj` and `down_proj_scale_inv`.
            if not name.endswith(".weight") and "weight_packed" not in tensors:
                stored[name + suffix.removeprefix("weight")] = tensor
            else:
                stored[f"{name.removesuffix('.weight')}.{suffix}"] = tensor
    for tensors, target in ((stored, folder), (plain, source)):
        copies = {name: each.contiguous().clone() for name, each in tensors.items()}
        save_file(copies, target / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return folder
