"""Checkpoints load, and their logits match those of transformers."""

import functools
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import EngineSettings, LoadFormat
from phasesplit.engine.startup.loading import load_engine
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.model import source
from phasesplit.model.config import read_config, read_generation_defaults
from tests.support.cluster import Cluster
from tests.support.models.back_ends import BACK_ENDS, assert_same_logits
from tests.support.models.checkpoints import Checkpoint, edit_json, random_prompt, write_checkpoint

SHAPES = {
    "grouped": {},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard_size": "100KB"},
    "stored in bfloat16": {"dtype": torch.bfloat16},
    "multi-head": {"num_key_value_heads": 4},
    "multi-query": {"num_attention_heads": 8, "num_key_value_heads": 1},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "awkward sizes": {
        "hidden_size": 44,
        "head_dim": 22,
        "intermediate_size": 37,
        "vocab_size": 331,
    },
    "wide heads": {"head_dim": 128, "initializer_range": 0.1},
}
TRAINED = {"original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4, **TRAINED},
    {"rope_type": "yarn", "factor": 32.0, **TRAINED},
    {"rope_type": "yarn", "factor": 32.0, "beta_fast": 4, "truncate": False, **TRAINED},
    {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 0.5, **TRAINED},
]


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_transformers(tmp_path, shape, back_end):
    assert_same_logits(write_checkpoint(tmp_path, **SHAPES[shape]), BACK_ENDS[back_end]())


@pytest.mark.parametrize("form", ["rope_parameters", "rope_scaling", "rope_scaling with type"])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_rules_match_transformers_in_every_config_form(copy, rope, form):
    if form == "rope_parameters":
        edit_json(copy / "config.json", rope_parameters={**rope, "rope_theta": 500.0})
    else:
        key = "type" if form.endswith("type") else "rope_type"
        old = {key if name == "rope_type" else name: value for name, value in rope.items()}
        edit_json(copy / "config.json", rope_parameters=..., rope_scaling=old, rope_theta=500.0)
    assert_same_logits(Checkpoint(copy), CpuKernels(torch.float32))


def test_yarn_added_as_qwens_model_card_says_extends_the_context(tmp_path):
    model = write_checkpoint(tmp_path, model_type="qwen2", max_position_embeddings=32)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_scaling=yarn)
    prompt = random_prompt(120)

    with Cluster(model, 0, 0, 1) as cluster:
        reply = cluster.client.generate(prompt, temperature=0, ignore_eos=True)

    assert reply.token_ids == model.greedy(prompt, 4 * 32 - 120)


@pytest.mark.parametrize("architecture", ["MistralForCausalLM", "MinistralForCausalLM"])
def test_a_ministral_that_transformers_has_saved_again_loads(tmp_path, architecture):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    write_checkpoint(
        tmp_path, model_type="ministral", head_dim=16, sliding_window=24, layer_types=kinds
    )
    edit_json(tmp_path / "config.json", architectures=[architecture])

    assert_same_logits(Checkpoint(tmp_path), CpuKernels(torch.float32))


def test_the_parameter_count_matches_transformers(tiny):
    matrices = sum(each.numel() for each in tiny.reference.parameters() if each.ndim == 2)
    assert read_config(tiny.folder).parameters == matrices


def test_every_eos_id_and_sampling_default_is_read(copy):
    edit_json(copy / "generation_config.json", eos_token_id=[7, 8], top_p=0.9, max_new_tokens=5)
    defaults = read_generation_defaults(copy)
    assert defaults.eos_token_ids == {2, 7, 8}
    assert defaults.options == {"top_p": 0.9, "max_tokens": 5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*Llama"),
        ({"quantization_config": {"bits": 4}}, "Quantized"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope.*yarn"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lack 'factor'"),
        ({"hidden_size": "wide"}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \(96, 64\)"),
        ({"num_hidden_layers": 4}, "lack layers.3"),
        ({"num_hidden_layers": 10**9}, "up to 4096, not 1000000000"),
        ({"intermediate_size": 10**9}, "Too little memory"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types must be 3 of"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "qwen2_moe", "architectures": ...}, "qwen2_moe.*Qwen3ForCausalLM.*SmolVLM"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load_engine(str(copy), EngineSettings("cpu"))


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_a_truncated_weights_file_is_named(copy, kept_bytes):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated.*download it again"):
        load_engine(str(copy), EngineSettings("cpu"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2049}, "2049.*2048"),
        ({"kv_cache_tokens": 10**12}, "Too little memory.*--kv-cache-tokens below"),
    ],
)
def test_settings_beyond_the_model_or_the_machine_are_refused(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        load_engine(str(tiny), EngineSettings("cpu", **settings))


def test_a_gated_model_says_how_to_log_in(monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        where = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": tmp_path}
        for name in ("hf_hub_download", "snapshot_download"):
            download = functools.partial(getattr(huggingface_hub, name), **where, token=False)
            monkeypatch.setattr(huggingface_hub, name, download)
        with pytest.raises(StartupError, match=r"maker/gated is gated.*hf auth login"):
            source.locate("maker/gated")
        hub.shutdown()


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny.folder / "config.json", tmp_path)
    with pytest.raises(StartupError, match=r"no model\.safetensors.*--load-format dummy"):
        load_engine(str(tmp_path), EngineSettings("cpu"))
    engine = load_engine(str(tmp_path), EngineSettings("cpu", load_format=LoadFormat.DUMMY))
    real = load_engine(str(tiny), EngineSettings("cpu"))
    assert engine.fingerprint["weights"] != real.fingerprint["weights"]


def test_the_fingerprint_depends_on_the_tensors_and_not_on_sharding(tiny, tmp_path, copy):
    def digest(model):
        return load_engine(str(model), EngineSettings("cpu")).fingerprint["weights"]

    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.2.mlp.down_proj.weight"][5, 7] += 0.5
    save_file(tensors, copy / "model.safetensors")
    assert digest(write_checkpoint(tmp_path / "sharded", shard_size="100KB")) == digest(tiny)
    assert digest(copy) != digest(tiny)
