"""Writes tiny checkpoints as GGUF with the `gguf` library, in the layout that llama.cpp uses."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import BOS, EOS, Checkpoint, sentencepiece_tokenizer

Type = gguf.GGMLQuantizationType

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "rope_type": "rope.scaling.type",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0} | {
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GGUF_FAMILIES = {
    "llama 3": {"rope_parameters": _LLAMA3, "max_position_embeddings": 16_384},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mixtral": {"model_type": "mixtral", **_EXPERTS},
    "ministral3": {"model_type": "ministral3", "head_dim": 32}
    | {
        "rope_parameters": _YARN
        | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "qwen2": {"model_type": "qwen2", "rope_parameters": _YARN | {"rope_theta": 1e6}},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3_moe": {"model_type": "qwen3_moe", "head_dim": 32, "moe_intermediate_size": 32}
    | {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "gemma3": {"model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 32}
    | {"num_hidden_layers": 6, "sliding_window": 24}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "granitemoe": {"model_type": "granitemoe", **_EXPERTS, "residual_multiplier": 0.22}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "logits_scaling": 1.5},
    "gpt_oss": {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 24, **_EXPERTS},
}
"""Overrides for `write_checkpoint`, with only settings that a GGUF file can state."""


def random_blocks(shape, kind, seed=0):
    """Random bytes whose float16 scales, wherever a type keeps them, are finite and small."""
    generator = np.random.default_rng(seed)
    data = generator.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Type.MXFP4:
        blocks[:, 0] = generator.integers(110, 130, len(blocks))
        return data
    starts = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}.get(kind.name, (0, 2))
    for start in starts:
        scales = generator.uniform(-1e-4, 1e-4, (len(blocks), 1)).astype(np.float16)
        blocks[:, start : start + 2] = scales.view(np.uint8)
    return data


def write_gguf(checkpoint, path, type_of=lambda name: Type.F32, metadata=(), tensors=()):
    """Return a checkpoint of the values that the library's dequantization gives.

    `metadata` and `tensors` replace entries of the file. A value of ... removes one.
    """
    config = json.loads((checkpoint.folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    stored, values = {}, {}
    for name, tensor in load_file(checkpoint.folder / "model.safetensors").items():
        is_transposed = architecture == "gpt-oss" and tensor.ndim == 3
        array = (tensor.mT if is_transposed else tensor).contiguous().numpy()
        is_matrix = array.ndim > 1 and not re.search(r"bias|router|\.gate\.", name)
        kind = type_of(name) if is_matrix else Type.F32
        is_k_quant = kind.name.endswith("_K")  # The library cannot quantize to these.
        data = (
            random_blocks(array.shape, kind, len(stored))
            if is_k_quant
            else gguf.quantize(array, kind)
        )
        value = torch.from_numpy(gguf.dequantize(data, kind).copy())
        values[name] = (value.mT if is_transposed else value).contiguous()
        stored[name] = (data, kind)
    stored = _as_llama_cpp_stores(stored, config, architecture)
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    if rope["rope_type"] == "llama3":
        model = checkpoint.reference.model.rotary_emb
        plain = rope["rope_theta"] ** -torch.linspace(0, 1, len(model.inv_freq) + 1)[:-1]
        stored["rope_freqs.weight"] = ((plain / model.inv_freq).numpy(), Type.F32)
    if rope["rope_type"] in ("default", "llama3"):
        rope = {"rope_theta": rope["rope_theta"]}
    settings = {
        f"{architecture}.{_KEYS[key]}": value
        for key, value in (config | rope).items()
        if key in _KEYS and value is not None
    }
    write_entries(
        path, architecture, settings | _vocabulary() | dict(metadata), stored | dict(tensors)
    )
    (folder := path.with_suffix(".reference")).mkdir(exist_ok=True)
    shutil.copy(checkpoint.folder / "config.json", folder)
    save_file(values, folder / "model.safetensors")
    return Checkpoint(folder)


def write_entries(path, architecture, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture))
    for key, value in metadata.items():
        if value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in tensors.items():
        if entry is not ...:
            writer.add_tensor(name, np.ascontiguousarray(entry[0]), raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _as_llama_cpp_stores(stored, config, architecture):
    (member,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config["num_hidden_layers"])
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    result = {}
    for name, (data, kind) in stored.items():
        suffix = "bias" if name.endswith("bias") else "weight"
        if re.search(r"[qk]_proj", name) and architecture in ("llama", "mistral3", "granitemoe"):
            data = (
                data.reshape(-1, 2, head_size // 2, *data.shape[1:])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        if architecture == "gemma3" and name.endswith("norm.weight"):
            data = data + 1
        experts = f"blk.{name.split('.')[2]}.ffn_{{}}_exps.{suffix}" if "layers" in name else ""
        if "gate_up_proj" in name or "input_linear" in name:
            halves = (
                (data[:, ::2], data[:, 1::2]) if architecture == "gpt-oss" else np.split(data, 2, 1)
            )
            for part, half in zip(("gate", "up"), halves, strict=True):
                result[experts.format(part)] = (half, kind)
        elif "experts.down_proj" in name:
            result[experts.format("down")] = (data, kind)
        elif one := re.search(r"experts\.(\d+)\.(\w+)", name):
            part = {"w1": "gate", "w2": "down", "w3": "up"}.get(
                one[2], one[2].removesuffix("_proj")
            )
            count = config.get("num_local_experts") or config["num_experts"]
            empty = (np.empty((count, *data.shape), data.dtype), kind)
            result.setdefault(experts.format(part), empty)[0][int(one[1])] = data
        else:
            result[f"{names.get_name(name.removesuffix(f'.{suffix}'))}.{suffix}"] = (data, kind)
    return result


def _vocabulary():
    ids = sentencepiece_tokenizer().get_vocab()
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(id_) for id_ in range(len(tokens))],
        "tokenizer.ggml.token_type": [*map(int, types), *[1] * (len(tokens) - len(types))],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
    }
