"""GGUF files, against the `gguf` library's dequantization and transformers."""

import functools
import json
import random
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from phasesplit.core.errors import StartupError
from phasesplit.core.sharding import Shard
from phasesplit.kernels.quantized_weight import CodeType
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model import source
from phasesplit.model.config import read_config, read_generation_defaults
from phasesplit.model.decoder import Decoder
from phasesplit.model.formats import open_weights
from phasesplit.model.formats.gguf import blocks
from phasesplit.model.formats.gguf.header import QUANTIZED_TYPES, Header
from phasesplit.model.formats.gguf.tokenizer import convert_tokenizer
from phasesplit.model.vocabulary import load_vocabulary
from router.inputs.prompts import PromptEncoder
from tests.support.models.checkpoints import (
    BOS,
    EOS,
    REAL_MODEL,
    random_prompt,
    sentencepiece_tokenizer,
    write_checkpoint,
)
from tests.support.models.forward import Forward
from tests.support.models.gguf_files import GGUF_FAMILIES, Type, random_blocks, write_gguf

KERNELS = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/phasesplit/gguf"


@pytest.fixture
def file(tiny, tmp_path):
    write_gguf(tiny, path := tmp_path / "tiny.GGUF", lambda name: Type.Q4_0)
    return path


def load(path, shard=None):
    folder = source.locate(str(path))
    weights = open_weights(str(path), folder, shard)
    Decoder(read_config(folder), weights, KERNELS, 16)
    return weights


def assert_same_logits(path, reference):
    prompt = random_prompt(70)
    logits = Forward(path, KERNELS).logits(prompt)
    torch.testing.assert_close(logits, reference.logits(prompt), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_blocks_unpack_to_the_librarys_values(name, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_WEIGHTS", 7 * 256)
    data = random_blocks((3, 5, 512), Type[name])
    weight = blocks.unpack(torch.from_numpy(data), name)
    expected = torch.from_numpy(gguf.dequantize(data, Type[name]))
    # These have a multiple of their scales added to their offsets, which is rounded to float32.
    error = 2e-7 * expected.abs().max() if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 0
    torch.testing.assert_close(weight.dequantize(), expected, atol=error, rtol=0)
    is_small = weight.codes.min() >= -8 and weight.codes.max() <= 7
    assert (weight.code_type == CodeType.INT4) == is_small


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_each_architecture_gives_transformers_logits(family, tmp_path):
    def type_of(name):
        if "experts" in name:
            return Type.MXFP4 if family == "gpt_oss" else Type.Q4_1
        return Type.Q5_0 if "v_proj" in name else Type.Q8_0 if "embed" in name else Type.Q4_0

    checkpoint = write_checkpoint(tmp_path, **GGUF_FAMILIES[family])
    assert_same_logits(path := tmp_path / "model.gguf", write_gguf(checkpoint, path, type_of))
    # For some model types, transformers would rather use its own tokenizer class.
    encoder, text = PromptEncoder(source.locate(str(path)), None), "the thing is 12"
    assert encoder.encode_text(text, 99) == sentencepiece_tokenizer().encode(text).ids


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, "float16"), (Type.BF16, "bfloat16")])
def test_16_bit_files_give_transformers_logits(tiny, tmp_path, kind, dtype):
    assert_same_logits(path := tmp_path / "model.gguf", write_gguf(tiny, path, lambda name: kind))
    assert read_config(source.locate(str(path))).stored_dtype == dtype


def test_a_mix_of_k_quants_gives_transformers_logits(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    kinds = {"q": Type.Q4_K, "k": Type.Q3_K, "v": Type.Q6_K, "gate": Type.Q2_K, "down": Type.Q5_K}

    def type_of(name):
        return kinds.get(name.split(".")[-2].removesuffix("_proj"), Type.Q6_K)

    path = tmp_path / "model.gguf"
    assert_same_logits(path, write_gguf(write_checkpoint(tmp_path, **sizes), path, type_of))


def test_the_config_summarizes_the_types(file):
    config = read_config(source.locate(str(file)))
    assert config.checkpoint_quantization.name == "gguf Q4_0"
    loaded_bytes = config.quantized_parameters * config.checkpoint_quantization.bits_per_weight / 8
    stored_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert loaded_bytes == pytest.approx(stored_bytes, rel=0.03)


def test_the_digest_covers_every_tensor_at_any_degree(file):
    whole = load(file).digest()
    assert sum(load(file, Shard(rank, 3)).digest() for rank in range(3)) == whole
    original = file.read_bytes()
    for tensor in gguf.GGUFReader(file).tensors[:12]:
        changed = bytearray(original)
        changed[tensor.data_offset] ^= 1
        file.write_bytes(changed)
        assert load(file).digest() != whole, tensor.name


def test_the_folder_is_written_once_and_follows_the_file(tiny, file, cache):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(source.locate, [str(file)] * 4))
    assert list(cache.iterdir()) == [folder]
    assert load(folder).digest() == load(file).digest()  # `serve` gives workers the folder.
    write_gguf(tiny, file, metadata={"llama.context_length": 99, "general.sampling.temp": 0.6})
    folder = source.locate(str(file))
    assert read_config(folder).max_positions == 99
    assert read_generation_defaults(folder).options == {"temperature": 0.6}


def test_a_router_needs_no_torch_and_other_models_need_no_gguf(tiny, file):
    script = (
        "import sys; from phasesplit.model import formats, source\n"
        f"source.locate({str(tiny)!r}); assert 'gguf' not in sys.modules\n"
        f"source.locate({str(file)!r}); assert not {{'torch', 'transformers'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_file_on_the_hub_is_downloaded_and_pinned(file, tmp_path, monkeypatch):
    content, commit = file.read_bytes(), "c" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith("/q4/tiny.gguf") else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", '"tag"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        where = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": tmp_path / "hub"}
        download = functools.partial(huggingface_hub.hf_hub_download, **where, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        pinned = source.pin_revision("maker/tiny-GGUF/q4/tiny.gguf")
        assert pinned == f"maker/tiny-GGUF/q4/tiny.gguf@{commit}"
        assert load(pinned).digest() == load(file).digest()
        with pytest.raises(StartupError, match=r"other\.gguf is not a file, and could not be down"):
            source.locate("maker/tiny-GGUF/other.gguf")
        with pytest.raises(StartupError, match=r"name one file: maker/tiny-GGUF/FILE\.gguf"):
            source.locate("maker/tiny-GGUF")
        hub.shutdown()


def test_a_sentencepiece_vocabulary_gives_the_original_ids_and_template(file):
    folder, original = source.locate(str(file)), sentencepiece_tokenizer()
    loaded = PreTrainedTokenizerFast.from_pretrained(folder)
    for text in ("the thing is an\nanswer", "é  🦀 and</s>then"):
        assert loaded.backend_tokenizer.encode(text).ids == original.encode(text).ids
    assert loaded.decode(loaded.encode("the é"), skip_special_tokens=True) == "the é"
    chat = loaded.apply_chat_template([{"role": "user", "content": "the"}], return_dict=False)
    assert chat == [BOS, original.token_to_id("▁the"), EOS]
    assert read_generation_defaults(folder).eos_token_ids == {EOS}
    assert load_vocabulary(folder).decode_str(chat[1:2]) == " the"


def test_a_byte_level_vocabulary_gives_the_original_ids(tmp_path):
    text = (source.locate(REAL_MODEL) / "tokenizer.json").read_text()
    original, content = Tokenizer.from_str(text), json.loads(text)
    tokens = sorted(content["model"]["vocab"], key=original.token_to_id)
    control = len(content["added_tokens"])
    metadata = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": [*tokens, "<think>", "[PAD1]"],
        "token_type": [3] * control + [1] * (len(tokens) - control) + [4, 5],
        "merges": [
            each if isinstance(each, str) else " ".join(each) for each in content["model"]["merges"]
        ],
        "bos_token_id": 1,
        "eos_token_id": 0,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer, config, eos_ids = convert_tokenizer(Header(tmp_path, metadata | templates, {}))
    for text in ("<|im_start|>user\nIt's  1234,   5 東京 🦀<|im_end|>\n", " \n\n\tx  "):
        assert (ids := tokenizer.encode(text).ids) == original.encode(text).ids
        assert tokenizer.decode(ids) == original.decode(ids)
    assert tokenizer.encode("<think>").ids == [len(tokens)]
    assert tokenizer.decode([len(tokens), len(tokens) + 1]) == "<think>"
    assert eos_ids == [original.token_to_id(each) for each in ("<|endoftext|>", "<|im_end|>")]
    assert config["chat_template"][1] == {"name": "tool_use", "template": "tools"}


def floats(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape), Type.F32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'.*may be llama, "),
        ({"general.type": "adapter"}, "of the type 'adapter'"),
        ({"split.count": 3}, "split into 3 files.*--merge"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE scaling 'longrope'"),
        ({"llama.rope.dimension_count": 8}, "'llama.rope.dimension_count' to 8"),
        ({"llama.attention.causal": False}, "'llama.attention.causal' to False"),
        ({"llama.attn_logit_softcapping": 50.0}, "'llama.attn_logit_softcapping' to 50"),
        ({"llama.block_count": ...}, "lacks llama.block_count"),
        ({"llama.block_count": 4}, "tensors of 3 layers, and not of 4"),
        ({"llama.embedding_length": "wide"}, "embedding_length must be of type int, not 'wide'"),
        ({"llama.attention.head_count_kv": 3}, "4 heads must be a multiple of the 3"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer of the kind 't5'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "poro"}, "pre-tokenizer 'poro'"),
        ({"tokenizer.ggml.scores": [0.0]}, "1 entries for 320 tokens"),
        ({"output.weight": (np.zeros((320, 36), np.uint8), Type.IQ4_NL)}, "the type IQ4_NL"),
        ({"blk.0.ffn_up_shexp.weight": floats(2, 2)}, "tensor 'blk.0.ffn_up_shexp.weight'"),
        ({"blk.0.attn_q.bias": floats(64)}, "bias on attn_q and none on attn_output"),
        ({"rope_freqs.weight": floats(8)}, "not Llama 3's scaling"),
        ({"blk.1.ffn_up.weight": ...}, "lacks the tensor for layers.1.mlp.up_proj"),
        ({"blk.1.ffn_norm.weight": floats(3)}, r"ffn_norm.weight has the shape \(3,\).*\(64,\)"),
        ({"output.weight": (np.full((320, 36), 255, np.uint8), Type.Q4_0)}, "not a finite"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, tmp_path, changes, message):
    kind = "tensors" if next(iter(changes)).endswith((".weight", ".bias")) else "metadata"
    write_gguf(tiny, path := tmp_path / "odd.gguf", **{kind: changes})
    with pytest.raises(StartupError, match=rf"odd\.gguf.*{message}"):
        load(path)


def test_a_damaged_file_gets_a_message_that_names_the_cause(file, cache):
    whole = file.read_bytes()
    count_at = whole.index(b"tokenizer.ggml.scores") + len("tokenizer.ggml.scores") + 8
    offset_at = whole.index(b"token_embd.weight") + len("token_embd.weight") + 24
    cases = [(whole[:size], f"truncated.*has {size:,} bytes") for size in (0, 6, 20, 3000, 60_000)]
    cases += [
        (whole[:offset_at] + b"\1" + whole[offset_at + 1 :], "token_embd.weight' does not start"),
        (whole[:30_000], f"describes at least {len(whole):,}"),
        (b"<!DOCTYPE html>", "not a GGUF file: it starts with b'<!DOCTYP'"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF\1\0\0\0" + whole[8:], "not version 1"),
        (b"GGUF\0\0\0\3" + whole[8:], "big-endian"),
        (whole[:count_at] + struct.pack("<Q", 2**40) + whole[count_at + 8 :], "damaged.*an array"),
    ]
    for content, message in cases:
        file.write_bytes(content)
        with pytest.raises(StartupError, match=rf"tiny\.GGUF.*{message}"):
            source.locate(str(file))
    assert not list(cache.iterdir())


def test_random_damage_to_the_header_never_gives_another_exception(file):
    whole, generator = file.read_bytes(), random.Random(0)
    header_bytes, refused = gguf.GGUFReader(file).data_offset, 0
    settings, table = (
        range(whole.index(b"<unk>")),
        range(whole.index(b"bos_token_id"), header_bytes),
    )
    for positions in (settings, table, range(header_bytes)) * 20:
        changed = bytearray(whole)
        changed[generator.choice(positions)] = generator.randrange(256)
        file.unlink()  # After a failed load, a thread may still be reading ahead in its mapping.
        file.write_bytes(changed)
        try:
            load(file)
        except StartupError:
            refused += 1
    assert refused > 30


def test_a_wrong_path_says_what_to_give(file, tmp_path):
    with pytest.raises(StartupError, match=r"absent\.gguf is not a file"):
        source.locate("absent.gguf")
    with pytest.raises(StartupError, match=r"Give one GGUF file, such as .*tiny\.GGUF"):
        source.locate(str(tmp_path))
