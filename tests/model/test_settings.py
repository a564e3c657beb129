"""A setting in config.json that changes the arithmetic is implemented or refused, never ignored."""

import json
import shutil

import pytest
import torch

from phasesplit.core.errors import StartupError
from phasesplit.core.kv.fingerprint import differences
from phasesplit.model import families
from phasesplit.model.config import read_config
from tests.support.models.checkpoints import (
    FAMILIES,
    WINDOW,
    Checkpoint,
    edit_json,
    random_prompt,
    write_checkpoint,
)
from tests.support.models.configs import CONFIGS

TINY_MODELS = {"llama": {}, "ministral": {"model_type": "ministral", "head_dim": 16}} | {
    each["model_type"]: each for each in FAMILIES.values()
}


def _other_value(value):
    return not value if isinstance(value, bool) else 2 if value is None else value + 1


@pytest.mark.parametrize(
    "model_type", [key for key, family in families.FAMILIES.items() if not family.text_types]
)
def test_a_change_that_we_ignore_is_one_that_transformers_ignores(tmp_path, model_type):
    checkpoint, prompt = write_checkpoint(tmp_path, **TINY_MODELS[model_type]), random_prompt(30)
    assert len(prompt) > WINDOW
    path, config, logits = (
        tmp_path / "config.json",
        read_config(tmp_path),
        checkpoint.logits(prompt),
    )
    saved, ignored = json.loads(path.read_text()), {}
    for name, value in saved.items():
        if isinstance(value, int | float | None):
            path.write_text(json.dumps(saved | {name: _other_value(value)}))
            try:
                if read_config(tmp_path) == config:
                    ignored[name] = _other_value(value)
            except StartupError:
                continue
    # transformers requires this one to be at most 1.
    path.write_text(json.dumps(saved | ignored | {"initializer_range": 0.5}))
    assert "use_cache" in ignored
    assert torch.equal(Checkpoint(tmp_path).logits(prompt), logits), ignored


@pytest.mark.parametrize(
    "setting",
    [
        {"partial_rotary_factor": 0.5},
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
        {"is_causal": False},
        {"rope_interleaved": True},
        {"num_local_experts": 8},
        {"residual_multiplier": 0.2},
        {"clip_qkv": 8},
        {"per_layer_config": {"1": {"head_dim": 8}}},
    ],
    ids=lambda setting: next(iter(setting)),
)
@pytest.mark.parametrize("place", ["top level", "RoPE parameters", "text_config"])
def test_a_setting_that_is_not_implemented_is_refused_by_name(tiny, tmp_path, setting, place):
    llama = json.loads((tiny.folder / "config.json").read_text())
    content = {
        "top level": llama | setting,
        "RoPE parameters": llama | {"rope_parameters": setting},
        "text_config": {"model_type": "idefics3", "vision_config": {}}
        | {"text_config": llama | setting},
    }
    (tmp_path / "config.json").write_text(json.dumps(content[place]))
    with pytest.raises(StartupError, match=f"with {next(iter(setting))} set to"):
        read_config(tmp_path)


def test_settings_that_are_off_and_notes_from_other_tools_change_nothing(tiny, tmp_path):
    shutil.copy(tiny.folder / "config.json", tmp_path)
    off = {"partial_rotary_factor": 1.0, "is_causal": True, "use_mrope": False, "clip_qkv": None}
    notes = {"unsloth_version": "1", "attn_implementation": "sdpa", "output_attentions": True}
    edit_json(tmp_path / "config.json", **off, **notes, _attn_implementation_autoset=True)
    assert read_config(tmp_path) == read_config(tiny.folder)


def test_the_extra_keys_in_qwen3_coders_config_change_nothing(tmp_path):
    shutil.copy(CONFIGS / "qwen3-30b-a3b/config.json", tmp_path)
    edit_json(tmp_path / "config.json", use_qk_norm=True, shared_expert_intermediate_size=0)
    assert read_config(tmp_path) == read_config(CONFIGS / "qwen3-30b-a3b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 33}, "num_experts_per_tok must be .* up to 32, not 33"),
        ({"num_local_experts": 0}, "num_local_experts must be a positive integer"),
        ({"residual_multiplier": 0}, "residual_multiplier must be a positive number, not 0"),
        ({"shared_intermediate_size": 1024}, "shared_intermediate_size set to 1024"),
    ],
)
def test_bad_expert_settings_are_refused(tmp_path, changes, message):
    shutil.copy(CONFIGS / "granite-3.1-1b-a400m/config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        read_config(tmp_path)


def test_the_fingerprint_names_the_setting_and_the_layer_that_differ(tmp_path):
    for window in (8, 9):
        write_checkpoint(tmp_path / str(window), **FAMILIES["gemma3"] | {"sliding_window": window})
    first, second = (read_config(tmp_path / name).fingerprint() for name in "89")
    expected = "attention.window is {0: 9, 1: 0, 2: 9}, not {0: 8, 1: 0, 2: 8}"
    assert differences(first, second) == expected


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [
        ("llama", {"layer_norm_eps": 1e-5, "activation_function": "silu"}),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e4, "attn_factor": 0.878}}),
        ("qwen3_moe", {"use_qk_norm": True}),
        ("qwen2", {"dual_chunk_attention_config": {"original_max_position_embeddings": 2048}}),
    ],
)
def test_published_keys_that_transformers_ignores_are_accepted(tmp_path, model_type, extra):
    checkpoint, prompt = write_checkpoint(tmp_path, **TINY_MODELS[model_type]), random_prompt(30)
    config, logits = read_config(tmp_path), checkpoint.logits(prompt)
    longer = {"max_position_embeddings": 1_010_000} if model_type == "qwen2" else {}
    edit_json(tmp_path / "config.json", **extra, **longer)
    assert torch.equal(Checkpoint(tmp_path).logits(prompt), logits)
    assert read_config(tmp_path) == config
