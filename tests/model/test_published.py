"""Published configs load, with transformers' tensor names, and in each layout of the tensors."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from phasesplit import InvalidRequest
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.weights import Weights, canonical_name
from tests.support.cluster import FixedSplit
from tests.support.models.back_ends import assert_same_logits
from tests.support.models.checkpoints import (
    EXPERT_FAMILIES,
    MINISTRAL3,
    TINY,
    Checkpoint,
    random_prompt,
    unsettled,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.configs import CONFIGS
from tests.support.models.forward import Forward
from tests.support.models.vision import file_of, picture, url_part

# Billions of parameters in all and for each token, from the models' publishers. OpenAI leaves the
# embeddings (0.58) out of its active count of 3.61.
PARAMETERS_B = {
    "granite-3.1-1b-a400m": (1.3, 0.4),
    "qwen3-30b-a3b": (30.5, 3.3),
    "mixtral-8x7b": (46.7, 12.9),
    "gpt-oss-20b": (20.9, 3.61 + 0.58),
    "ministral-3-3b": (3.4, 3.4),
    "qwen3.5-0.8b": (0.8, 0.8),
    "gemma-4-26b-a4b": (25.2, 3.8),
    "gemma-4-31b": (30.7, 30.7),
}


class ShapesOnly(Weights):
    """`Weights` that hold no data, and remove each tensor from `shapes` when it is read."""

    def __init__(self, shapes):
        self.shapes, self._stored = shapes, dict(shapes)

    def has(self, name):
        return name in self.shapes

    def read(self, name, *shape):
        assert self._stored[name] == shape, name
        self.shapes.pop(name, None)
        return torch.empty(shape, device="meta")


@pytest.mark.parametrize("name", PARAMETERS_B)
def test_the_decoder_reads_exactly_transformers_tensors(name):
    ours, theirs = read_config(CONFIGS / name), AutoConfig.from_pretrained(CONFIGS / name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs.get_text_config())
    shapes = {canonical_name(key): each.shape for key, each in model.named_parameters()}
    matrices = [each for key, each in shapes.items() if len(each) > 1 and "bias" not in key]

    Decoder(ours, ShapesOnly(shapes), ReferenceKernels(torch.device("meta"), torch.float32), 16)

    assert shapes == {}
    assert ours.parameters == sum(each.numel() for each in matrices)
    counts_b = ours.parameters / 1e9, ours.active_parameters / 1e9
    assert counts_b == pytest.approx(PARAMETERS_B[name], abs=0.06)


@pytest.mark.parametrize(
    ("name", "published_tensor"),
    [
        ("granitemoe", "block_sparse_moe.input_linear.weight"),
        ("mixtral", "block_sparse_moe.experts.0.w1.weight"),
        ("qwen3_moe", "mlp.experts.0.gate_proj.weight"),
    ],
)
def test_published_and_fused_expert_tensors_give_the_same_logits(tmp_path, name, published_tensor):
    published = write_checkpoint(tmp_path / "published", **EXPERT_FAMILIES[name])
    published.reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    folders, prompt = [tmp_path / "published", tmp_path / "fused"], random_prompt(20)
    stored = [load_file(folder / "model.safetensors") for folder in folders]
    assert [f"model.layers.0.{published_tensor}" in each for each in stored] == [True, False]
    assert torch.equal(
        *(Forward(each, CpuKernels(torch.float32)).logits(prompt) for each in folders)
    )


def test_a_stored_head_that_differs_is_used_even_if_the_config_ties_it(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, path)
    assert_same_logits(Checkpoint(tmp_path), CpuKernels(torch.float32))


def test_a_multimodal_ministral_3_serves_text_and_refuses_images(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 8, "image_size": 28}
    parts = json.loads(json.dumps({"text_config": TINY | MINISTRAL3, "vision_config": vision}))
    torch.manual_seed(0)
    config = AutoConfig.for_model("mistral3", tie_word_embeddings=False, **parts)
    model = unsettled(AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    checkpoint, prompt = Checkpoint(tmp_path), random_prompt(40)
    vars(checkpoint)["reference"] = model

    with FixedSplit(checkpoint) as cluster:
        reply = cluster.client.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True)
        with pytest.raises(InvalidRequest, match="takes no images"):
            cluster.client.chat([{"role": "user", "content": [url_part(file_of(picture()))]}])

    assert reply.token_ids == checkpoint.greedy(prompt, 8)
    assert_same_logits(checkpoint, CpuKernels(torch.float32))
