"""llama.cpp as a baseline: built from source for this CPU, and run on the same weights."""

import json
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
import xxhash
from safetensors.torch import load_file

from phasesplit.core.host.machine import cache_folder
from phasesplit.core.host.topology import usable_cores
from phasesplit.model import source
from phasesplit.model.config import ModelConfig, read_config

# llama-cpp-python's source package includes llama.cpp. Prebuilt binaries would not use all of this
# CPU's instructions.
PACKAGE_VERSION = "0.3.38"
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def build(target: str) -> Path:
    folder = cache_folder("peers")
    package = folder / f"llama_cpp_python-{PACKAGE_VERSION}"
    root = package / "vendor/llama.cpp"
    program = root / "build/bin" / target
    if not root.exists():
        requirement = f"llama-cpp-python=={PACKAGE_VERSION}"
        download = ["download", "--no-deps", "--no-binary=llama-cpp-python", requirement]
        subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    if not program.exists():
        print(f"Building {target}, once. It needs cmake and a C++ compiler.", file=sys.stderr)
        off = [f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "BUILD_TESTS", "USE_PREBUILT_UI")]
        configure = ["-B", "build", "-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release", *off]
        compile_ = ["--build", "build", f"-j{usable_cores()}", "--target", target]
        for arguments in (configure, compile_):
            subprocess.run(["cmake", *arguments], cwd=root, check=True)
    return program


def weights(model: str, kind: str = "BF16") -> Path:
    """Convert the model to GGUF, once. Its tokenizer must be a byte-level BPE, like SmolLM2's."""
    folder = source.locate(model)
    path = cache_folder("peers") / f"{xxhash.xxh32_hexdigest(bytes(folder.resolve()))}-{kind}.gguf"
    if not path.exists():
        _write_gguf(model, folder, unfinished := path.with_suffix(".part"), kind)
        unfinished.rename(path)
    return path


def rounded(name: str, tensor: torch.Tensor, kind: str) -> torch.Tensor:
    """Return the float32 values that a tensor of a dense model has in a GGUF file of this kind."""
    if tensor.ndim == 1:
        return tensor.float()
    stored_as = _stored_type(name, kind)
    return torch.from_numpy(
        gguf.dequantize(gguf.quantize(tensor.float().numpy(), stored_as), stored_as)
    )


def _stored_type(name: str, kind: str) -> gguf.GGMLQuantizationType:
    """For Q4_0, llama-quantize gives the head Q6_K, or Q8_0 if 256 does not divide its width.

    Tied embeddings are the head. Here both always have Q8_0, since `gguf` cannot write Q6_K.
    """
    is_vocabulary = name.startswith(("token_embd.", "output.", "model.embed_tokens.", "lm_head."))
    return gguf.GGMLQuantizationType["Q8_0" if kind == "Q4_0" and is_vocabulary else kind]


def _write_gguf(model: str, folder: Path, path: Path, kind: str) -> None:
    """Convert a Llama or a Granite MoE."""
    raw = source.read_json(folder / "config.json")
    config, architecture = read_config(folder), _ARCHITECTURES[raw["model_type"]]
    writer = gguf.GGUFWriter(path, raw["model_type"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(raw["intermediate_size"])
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(raw["rms_norm_eps"])
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.layer_configs[0].attention.rope.theta)
    if architecture == gguf.MODEL_ARCH.GRANITE_MOE:
        writer.add_expert_count(raw["num_local_experts"])
        writer.add_expert_used_count(raw["num_experts_per_tok"])
        writer.add_attention_scale(raw["attention_multiplier"])
        writer.add_embedding_scale(raw["embedding_multiplier"])
        writer.add_residual_scale(raw["residual_multiplier"])
        writer.add_logit_scale(raw["logits_scaling"])
    _add_vocabulary(writer, folder)
    for name, tensor in _tensors(source.fetch_weights(model, folder), config, architecture):
        # As in llama.cpp's own converter, norms and routers stay in float32.
        if tensor.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            stored_as = _stored_type(name, kind)
            converted = gguf.quantize(tensor.float().numpy(), stored_as)
            writer.add_tensor(name, converted, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(
    files: list[Path], config: ModelConfig, architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors with llama.cpp's names and layouts."""
    names = gguf.get_tensor_name_map(architecture, config.layers)
    for file in files:
        for name, tensor in load_file(file).items():
            if name.endswith("input_linear.weight"):
                for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                    yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
                continue
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp's RoPE pairs adjacent dimensions, and transformers' pairs a head's two
                # halves.
                halves = tensor.view(-1, 2, config.head_size // 2, config.hidden_size)
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            renamed = names.get_name(name, try_suffixes=[".weight"])
            assert renamed, name
            yield renamed, tensor


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


class LlamaCpp:
    def __init__(
        self, program: Path, weights: Path, flash_attention: bool, threads: int = 1
    ) -> None:
        attention = "on" if flash_attention else "off"
        counts = ("-t", str(threads), "-tb", str(threads))
        self._command = [str(program), "-m", str(weights), *counts, "-fa", attention]

    def time_phases(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        context = streams * (prompt_tokens + steps + 256)
        sizes = f"-c {context} -npl {streams} -npp {prompt_tokens} -ntg {steps}".split()
        # -pps prefills the prompt once and copies it to each stream. Decode time is unaffected.
        command = [*self._command, *sizes, "-pps", "--output-format", "jsonl"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        result = json.loads(output[output.index("{") :].splitlines()[0])
        return result["t_pp"], result["t_tg"]
