"""GGUF files from llama.cpp's own tools.

The tests need `llama-quantize` on the PATH. Some also need llama.cpp's source in $LLAMA_CPP_DIR,
and sentencepiece, which its converter imports.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.baselines import llama_cpp
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model import source
from phasesplit.model.formats.gguf.header import read_header
from phasesplit.model.formats.gguf.tokenizer import convert_tokenizer
from router.inputs.prompts import PromptEncoder
from tests.model.test_real_model import QUESTIONS, STORY, TEXTS
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import REAL_MODEL, random_prompt, write_checkpoint
from tests.support.models.forward import Forward
from tests.support.models.gguf_files import GGUF_FAMILIES

LLAMA_CPP = os.environ.get("LLAMA_CPP_DIR", "")
needs_source = pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP_DIR is not set.")


def logits(path, prompt):
    return Forward(path, ReferenceKernels(torch.device("cpu"), torch.float32)).logits(prompt)


def quantize(path, kind, folder):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on the PATH. conda-forge's llama.cpp has it.")
    output = folder / f"{path.stem}-{kind}.gguf"
    command = ["llama-quantize", "--allow-requantize", path, output, kind]
    subprocess.run(command, check=True, capture_output=True)
    return output


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return quantize(llama_cpp.weights(REAL_MODEL), "Q4_K_M", tmp_path_factory.mktemp("smollm"))


def test_smollm2_as_q4_k_m_holds_a_chat_through_the_split(smollm):
    original, messages = AutoTokenizer.from_pretrained(source.locate(REAL_MODEL)), []
    turns = [("What is the capital of France?", "Paris"), ("And the capital of Italy?", "Rome")]
    with FixedSplit(smollm) as cluster:
        for question, answer in turns:
            messages.append({"role": "user", "content": question})
            reply = cluster.client.chat(messages, max_tokens=100, temperature=0)
            assert answer in reply.text
            assert reply.finish_reason == "stop"
            assert reply.route.prefill_worker != reply.route.decode_worker
            prompt = original.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
            assert reply.usage.prompt_tokens == len(prompt)
            from_ids = cluster.client.generate(prompt, max_tokens=100, temperature=0)
            assert reply.token_ids == from_ids.token_ids
            messages.append({"role": "assistant", "content": reply.text})


def test_smollm2s_tokenizer_gives_the_original_ids(smollm):
    original = Tokenizer.from_file(str(source.locate(REAL_MODEL) / "tokenizer.json"))
    encoder = PromptEncoder(source.locate(str(smollm)), None)
    for text in (*QUESTIONS, *TEXTS, "<|im_start|>x   12<|im_end|>", Path(__file__).read_text()):
        assert encoder.encode_text(text, 8192) == original.encode(text).ids


def test_smollm2_as_q4_k_m_gives_the_logits_of_llama_cpps_dequantization(smollm, tmp_path):
    prompt = AutoTokenizer.from_pretrained(source.locate(REAL_MODEL)).encode(STORY)
    expected = logits(quantize(smollm, "F32", tmp_path), prompt)
    torch.testing.assert_close(logits(smollm, prompt), expected, atol=1e-3, rtol=1e-4)


@needs_source
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_llama_cpps_converter_and_quantizer_keep_the_logits(family, tmp_path):
    # The converter accepts only tokenizers that it knows, and K-quants need rows of 256.
    if (
        family == "qwen2"
    ):  # transformers gives this model type Qwen's rules, whatever the files say.
        vocabulary = read_header(Path(LLAMA_CPP, "models/ggml-vocab-qwen2.gguf"))
        tokenizer = convert_tokenizer(vocabulary).tokenizer
    else:
        tokenizer = Tokenizer.from_file(str(source.locate(REAL_MODEL) / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 256, "intermediate_size": 256}
    checkpoint = write_checkpoint(tmp_path, **GGUF_FAMILIES[family], **sizes, initializer_range=0.1)
    path, prompt = tmp_path / "model.gguf", random_prompt(70)
    converter = [sys.executable, Path(LLAMA_CPP, "convert_hf_to_gguf.py"), tmp_path]
    subprocess.run([*converter, "--outtype", "f32", "--outfile", path], check=True)
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(logits(path, prompt), checkpoint.logits(prompt), **close)
    quantized = quantize(path, "MXFP4_MOE" if family == "gpt_oss" else "Q4_K_M", tmp_path)
    expected = logits(quantize(quantized, "F32", tmp_path), prompt)
    torch.testing.assert_close(logits(quantized, prompt), expected, **close)


@needs_source
@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "refact", "starcoder"]
)
def test_published_vocabularies_give_the_ids_recorded_from_their_own_tokenizers(name):
    path = Path(LLAMA_CPP, f"models/ggml-vocab-{name}.gguf")
    tokenizer = convert_tokenizer(read_header(path)).tokenizer
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        # SentencePiece adds a space even before a space. Like transformers, we do not.
        prefix = " " if name == "llama-spm" and text.startswith(" ") else ""
        ids = tokenizer.encode(prefix + text, add_special_tokens=False).ids
        assert ids == [int(each) for each in line.split()], text
        assert tokenizer.decode(ids) == text
