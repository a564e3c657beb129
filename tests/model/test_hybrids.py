"""Qwen 3.5 and Gemma 4, whose layers cache different things: recurrent state, KV, or nothing."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from phasesplit import InvalidRequest
from phasesplit.core.errors import StartupError
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.inputs import build_batch
from phasesplit.engine.startup.kernel_check import check_kernels
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config, read_generation_defaults
from phasesplit.model.decoder import Decoder
from phasesplit.model.weights import canonical_name
from tests.cuda.test_kernels import kernels_for
from tests.kernels.test_experts import FORMATS
from tests.model.test_published import ShapesOnly
from tests.support.cluster import FixedSplit
from tests.support.models.back_ends import BACK_ENDS, assert_same_logits
from tests.support.models.checkpoints import (
    FAMILIES,
    TINY,
    Checkpoint,
    edit_json,
    random_prompt,
    unsettled,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.configs import CONFIGS, reshaped
from tests.support.models.forward import Forward
from tests.support.models.gpu_like import gpu_like
from tests.support.models.vision import file_of, picture, url_part

PUBLISHED = sorted(path.name for each in ("qwen3.5-*", "gemma-4-*") for path in CONFIGS.glob(each))
QWEN, GEMMA = "qwen3_5", "gemma4 with shared KV"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp("hybrid"), **FAMILIES[name])
        for name in (QWEN, GEMMA, "qwen3_5_moe", "gemma4 with experts")
    }


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        (QWEN, "float32"),
        ("qwen3_5_moe", "int8"),
        (GEMMA, "int8"),
        ("gemma4 with experts", "bfloat16"),
    ],
)
def test_results_are_bit_identical_in_any_batch_chunk_size_and_thread_count(models, name, weights):
    dtype, method = ("bfloat16", weights) if weights == "int8" else (weights, None)
    forward = Forward(models[name], FORMATS[dtype](), quantization=method)
    check_kernels(forward.kernels, forward.decoder.config)
    prompts = [random_prompt(length) for length in (70, 9, 50)]
    ((logits, cached),) = forward.run(prompts[:1])
    # A chunk of 2 is shorter than the convolution's history.
    for threads, chunk_tokens in ((1, 1), (2, 2), (3, 13), (2, 1000)):
        forward.kernels.use_threads(threads)
        other_logits, other_cached = forward.run(prompts, chunk_tokens)[0]
        assert torch.equal(other_logits, logits)
        assert torch.equal(other_cached, cached)


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_int8_stays_close_to_transformers(models, name):
    prompt = random_prompt(40)
    actual, expected = (
        Forward(models[name], FORMATS["bfloat16"](), quantization="int8").logits(prompt),
        models[name].logits(prompt),
    )
    # Large random weights amplify rounding. Unrelated logits would be off by more than 1.
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1


@pytest.mark.parametrize("part", ["history", "matrices", "KV"])
def test_control_the_tokens_depend_on_each_part_of_a_hybrids_cache(models, part):
    forward, prompt = Forward(models[QWEN], BACK_ENDS["reference"]()), random_prompt(60)
    history = 3 * forward.decoder.config.layer_configs[0].attention.conv_channels
    states = forward.cache.states[0]
    erased = {"history": states[:, :history], "matrices": states[:, history:]}
    erased["KV"] = forward.cache.rows[1]
    ((logits, _),) = forward.run([prompt], 30, lambda layer: layer == 2 and erased[part].zero_())
    is_same = logits.argmax(1) == models[QWEN].logits(prompt).argmax(1)
    assert is_same[:30].all()
    assert not is_same[30:].all()


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_padded_and_overlapping_steps_give_transformers_tokens(models, name):
    prompts, options = [random_prompt(length) for length in (45, 3, 20)], {"ignore_eos": True}
    with FixedSplit(models[name], backend=gpu_like, step_tokens=32, prefix_cache=True) as cluster:
        streams = [
            cluster.client.stream(p, max_tokens=20, temperature=0, **options) for p in prompts
        ]
        replies = [[token for chunk in each for token in chunk.token_ids] for each in streams]
    assert replies == [models[name].greedy(prompt, 20) for prompt in prompts]


@pytest.mark.parametrize("back_end", [*BACK_ENDS, "triton"])
def test_a_padding_sequence_and_a_source_slot_are_left_alone(models, back_end):
    kernels = kernels_for(torch.float32) if back_end == "triton" else BACK_ENDS[back_end]()
    forward, stored = Forward(models[QWEN], kernels), []
    for state in forward.cache.states.values():
        state.fill_(0.5)
    batch = build_batch([ChunkInput(0, 2, [5, 6], [0], state_slots=(1, 2))])
    batch = batch.map(lambda array: torch.from_numpy(array).to(kernels.device))
    # If the padding ran, it would set slot 0 to zeros.
    batch = replace(
        batch,
        query_starts=batch.query_starts[[0, 1, 1]],
        context_lengths=batch.context_lengths[[0, 0]],
        block_tables=batch.block_tables[:, [0, 0]],
        state_slots=batch.state_slots.new_tensor([[1, 2], [NO_BLOCK, 0]]),
    )
    forward.decoder.hidden_states(batch.map(kernels.from_torch), forward.cache, stored.append)
    assert stored == [0, 1, 2]
    for state in forward.cache.states.values():
        assert (state != 0.5).any(1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize(
    ("method", "name"),
    [("convolve", "convolution"), ("delta_rule", "delta rule"), (None, "recurrent state")],
)
def test_control_a_wrong_state_kernel_fails_the_start_up_check(models, method, name):
    kernels = BACK_ENDS["reference"]()
    right = getattr(kernels, method or "delta_rule")

    def wrong(*arguments):
        out = right(*arguments)
        (out[-1] if method else arguments[-2].states[0][3]).mul_(1.01)  # Slot 3 is only a source.
        return out

    setattr(kernels, method or "delta_rule", wrong)
    with pytest.raises(StartupError, match=f"The {name} kernel is wrong"):
        check_kernels(kernels, reshaped(read_config(models[QWEN].folder)))


class ShapesAndScalars(ShapesOnly):
    def read(self, name, *shape):
        tensor = super().read(name, *shape)
        return torch.ones(1) if name.endswith("layer_scalar") else tensor


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_decoder_reads_exactly_the_text_tensors_of_the_multimodal_model(name):
    ours, theirs = read_config(CONFIGS / name), AutoConfig.from_pretrained(CONFIGS / name)
    with torch.device("meta"):
        tensors = AutoModelForImageTextToText.from_config(theirs).state_dict()
    if ours.tied_embeddings:
        del tensors["lm_head.weight"]
    text = {k: v for k, v in tensors.items() if k.startswith(("model.language_model.", "lm_head"))}
    weights = ShapesAndScalars({canonical_name(key): each.shape for key, each in text.items()})

    Decoder(ours, weights, ReferenceKernels(torch.device("meta"), torch.float32), 16)

    assert weights.shapes == {}
    assert ours.parameters == sum(each.numel() for each in text.values() if each.ndim > 1)


@pytest.mark.parametrize(
    ("name", "vision"),
    [
        (QWEN, {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        (GEMMA, {"num_hidden_layers": 1, "position_embedding_size": 8, "head_dim": 8}),
    ],
)
def test_a_multimodal_checkpoint_serves_text_and_refuses_images(tmp_path, name, vision):
    text = copy.deepcopy(TINY | FAMILIES[name])
    parts = {
        "text_config": text,
        "vision_config": vision | {"hidden_size": 16, "intermediate_size": 16},
    }
    torch.manual_seed(0)
    model_type = text["model_type"].removesuffix("_text")
    config = AutoConfig.for_model(model_type, tie_word_embeddings=False, **parts)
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


def test_the_published_gemma_4_config_format_gives_the_same_model(tmp_path):
    checkpoint = write_checkpoint(tmp_path, **FAMILIES["gemma4 with experts"], attention_bias=True)
    saved, path = read_config(tmp_path), tmp_path / "config.json"
    assert json.loads(path.read_text())["per_layer_config"]
    edit_json(path, per_layer_config=..., global_head_dim=32, num_global_key_value_heads=1)
    assert read_config(tmp_path) == saved
    assert_same_logits(checkpoint, BACK_ENDS["cpu"]())


def test_gated_attention_with_biases_and_other_rope_and_convolution_sizes(tmp_path):
    changes = {"attention_bias": True, "partial_rotary_factor": 0.75, "linear_conv_kernel_dim": 2}
    assert_same_logits(write_checkpoint(tmp_path, **FAMILIES[QWEN], **changes), BACK_ENDS["cpu"]())


def test_the_end_token_may_be_only_in_the_text_config():
    assert read_generation_defaults(CONFIGS / "qwen3.5-0.8b").eos_token_ids == {248044}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5-0.8b", {"attn_output_gate": False}, "attn_output_gate set to False"),
        ("qwen3.5-0.8b", {"output_gate_type": "sigmoid"}, "output_gate_type set to 'sigmoid'"),
        ("qwen3.5-0.8b", {"linear_value_head_dim": 48}, r"\(48\) a multiple of 32"),
        ("qwen3.5-0.8b", {"linear_num_value_heads": 24}, r"\(24\) must be a multiple of"),
        ("qwen3.5-0.8b", {"num_hidden_layers": 3}, "all 3 layers are recurrent"),
        ("qwen3.5-0.8b", {"rope_parameters": {"partial_rotary_factor": 2}}, "at most 1, not 2"),
        ("qwen3.5-0.8b", {"layer_types": ["mamba"] * 24}, "24 of linear_attention and full_"),
        ("qwen3.5-35b-a3b", {"mlp_only_layers": [1]}, "mlp_only_layers set to"),
        ("gemma-4-31b", {"use_bidirectional_attention": "all"}, "attention set to 'all'"),
        ("gemma-4-31b", {"attn_logit_softcapping": 50}, "attn_logit_softcapping set to 50"),
        ("gemma-4-31b", {"per_layer_config": {"3": {"skip": ["mlp"]}}}, "skip in per_layer_config"),
        ("gemma-4-12b", {"enable_moe_block": True}, "enable_moe_block set to True"),
        ("gemma-4-e2b", {"num_kv_shared_layers": 31}, "31, no full_attention layer stores KV"),
        ("gemma-4-e2b", {"vocab_size_per_layer_input": 9}, "vocab_size of 262144, not 9"),
        ("gemma-4-e2b", {"per_layer_config": {"15": {"head_dim": 8}}}, "the KV of layer 13"),
    ],
)
def test_settings_that_cannot_be_served_are_refused(tmp_path, name, changes, message):
    config = json.loads((CONFIGS / name / "config.json").read_text())
    config["text_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        read_config(tmp_path)
