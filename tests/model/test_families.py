"""Every model family matches transformers' logits and tokens."""

import json
import shutil
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from phasesplit import InvalidRequest
from phasesplit.core.errors import StartupError
from phasesplit.core.kv.cache_rules import prompt_state_blocks
from phasesplit.engine.settings import Dtype, EngineSettings, KernelChoice
from phasesplit.engine.startup.loading import load_engine
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.model.config import read_config
from phasesplit.model.vocabulary import load_vocabulary
from tests.support.cluster import Cluster, FixedSplit
from tests.support.models.back_ends import BACK_ENDS, assert_same_logits
from tests.support.models.checkpoints import (
    FAMILIES,
    GEMMA,
    WINDOW,
    Checkpoint,
    edit_json,
    random_prompt,
    sentencepiece_tokenizer,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.forward import Forward

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    write_tokenizer(folder)
    return write_checkpoint(folder, **FAMILIES[request.param])


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gemma"), **GEMMA)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_logits_match_transformers(family, back_end):
    assert_same_logits(family, BACK_ENDS[back_end]())


def test_replies_match_transformers_through_the_split_and_from_the_cache(family):
    has_state = "linear_attention" in (getattr(family.reference.config, "layer_types", None) or ())
    with FixedSplit(family, step_tokens=32, prefix_cache=True) as cluster:
        for length in (WINDOW - 5, WINDOW, WINDOW + 1, 8 * WINDOW):
            prompt = random_prompt(length)
            expected = family.greedy(prompt, 10)
            logprobs = family.logits(prompt + expected[:-1])[-10:].log_softmax(1).amax(1).tolist()
            cold, warm = (
                cluster.client.generate(prompt, max_tokens=10, logprobs=0, **GREEDY) for _ in "12"
            )
            assert cold.route.kv_bytes > 0
            blocks = prompt_state_blocks(length) if has_state else (length - 1) // 16
            assert warm.usage.cached_tokens == blocks * 16
            for reply in (cold, warm):
                assert reply.token_ids == expected
                assert [each.logprob for each in reply.logprobs] == pytest.approx(
                    logprobs, abs=2e-3
                )


@pytest.mark.parametrize(
    "name", ["mistral", "qwen2 with a window", "qwen3 with a window", "gemma3"]
)
@pytest.mark.parametrize("wrong_window", [0, WINDOW + 1])
def test_control_ignoring_the_window_changes_the_logits_past_it(tmp_path, name, wrong_window):
    checkpoint, kernels = write_checkpoint(tmp_path, **FAMILIES[name]), CpuKernels(torch.float32)
    attend, prompt = kernels.attend, random_prompt(3 * WINDOW)
    kernels.attend = lambda *arguments: attend(*arguments[:4], arguments[4] and wrong_window)
    errors = (Forward(checkpoint, kernels).logits(prompt) - checkpoint.logits(prompt)).abs()
    assert errors[:WINDOW].max() < 2e-3 < 0.05 < errors[WINDOW:].max()


@pytest.mark.parametrize("name", ["mistral", "gemma3 untied"])
def test_a_sentencepiece_reply_streams_with_its_spaces(tmp_path, name):
    write_tokenizer(tmp_path)
    checkpoint, tokenizer = write_checkpoint(tmp_path, **FAMILIES[name]), sentencepiece_tokenizer()
    words = {i: 50 for chunk, i in tokenizer.get_vocab().items() if chunk[0] == "▁" != chunk}
    with Cluster(checkpoint) as cluster:
        stream = cluster.client.stream("the thing", max_tokens=40, logit_bias=words, seed=1)
        text = "".join(chunk.text for chunk in stream)
    assert text.count(" ") == 40
    whole = tokenizer.decode(tokenizer.encode("the thing").ids + stream.reply.token_ids)
    assert "the thing" + text == whole


def test_gemma_is_bit_identical_in_any_batch_and_chunk_size(gemma):
    forward, prompts = (
        Forward(gemma, CpuKernels(torch.bfloat16)),
        [random_prompt(n) for n in (70, 9)],
    )
    whole = forward.logits(prompts[0])
    assert torch.equal(forward.run(prompts, chunk_tokens=1)[0][0], whole)
    assert torch.equal(forward.run(prompts, chunk_tokens=13)[0][0], whole)


def test_the_older_gemma_config_format_gives_the_same_model(gemma, tmp_path):
    shutil.copytree(gemma.folder, tmp_path, dirs_exist_ok=True)
    assert "layer_types" in json.loads((tmp_path / "config.json").read_text())
    older = {"sliding_window_pattern": 3, "rope_theta": 900.0, "rope_local_base_freq": 50.0}
    dropped = dict.fromkeys(["layer_types", "rope_parameters", "_sliding_window_pattern"], ...)
    edit_json(tmp_path / "config.json", **older, **dropped, rope_scaling=GEMMA["rope_scaling"])
    assert read_config(tmp_path).windows == (WINDOW, WINDOW, 0)
    assert_same_logits(Checkpoint(tmp_path), CpuKernels(torch.float32))


def test_a_sparse_config_like_gemma_3_4bs_takes_transformers_defaults(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    whole = {"model_type": "gemma3", "text_config": text, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(text := theirs.text_config)
    assert ours.parameters == sum(each.numel() for each in model.parameters() if each.ndim == 2)
    assert ours.windows == tuple(1024 * (kind == "sliding_attention") for kind in text.layer_types)
    for layer, kind in zip(ours.layer_configs, text.layer_types, strict=True):
        rope, expected = layer.attention.rope, text.rope_parameters[kind]
        assert (rope.theta, rope.factor) == (expected["rope_theta"], expected.get("factor", 1))
    assert ours.max_positions == text.max_position_embeddings
    assert ours.vision.token_id == theirs.image_token_id
    assert ours.vision.frame_ids == (theirs.boi_token_id, theirs.eoi_token_id)


def test_gemma_is_refused_where_its_activations_would_be_float16(gemma):
    settings = EngineSettings("cpu", Dtype.FLOAT16, kernels=KernelChoice.REFERENCE)
    with pytest.raises(StartupError, match="--dtype bfloat16"):
        load_engine(str(gemma), settings)


def test_grammars_work_with_a_tokenizer_larger_than_the_model_like_gemma_3_1bs(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(path)
    assert load_vocabulary(tmp_path)
    with Cluster(tmp_path) as cluster:
        assert cluster.client.generate("a", choice=["yes", "no"]).text in ("yes", "no")


def test_template_arguments_reach_the_template(tiny, server, openai):
    messages, arguments = [{"role": "user", "content": "the thing"}], {"enable_thinking": False}
    render = AutoTokenizer.from_pretrained(tiny.folder).apply_chat_template
    plain, changed = (
        render(messages, add_generation_prompt=True, return_dict=False, **each)
        for each in ({}, arguments)
    )
    assert plain != changed
    body = {"chat_template_kwargs": arguments}
    reply = server.client.chat(messages, max_tokens=4, **body, **GREEDY)
    assert reply.token_ids == tiny.greedy(changed, 4)
    usage = openai.chat.completions.create(
        model=str(tiny), messages=messages, max_tokens=1, extra_body=body
    ).usage
    assert usage.prompt_tokens == len(changed)
    assert (
        json.loads(server.http("/tokenize", body | {"messages": messages})[2])["tokens"] == changed
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"chat_template": "{{ 1 }}"}, "cannot set chat_template"),
        ({"conversations": []}, "template refused"),
        ([1], "must be a JSON object"),
        ({"a": {1}}, "cannot be"),
    ],
)
def test_bad_template_arguments_are_refused(server, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        server.client.chat([{"role": "user", "content": "a"}], chat_template_kwargs=arguments)


@pytest.mark.parametrize(
    "rule",
    [
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate') }}"
        "{% endif %}",
        "{# tools #}{% if m.role == 'tool' and not (m.tool_call_id|length == 9 and "
        "m.tool_call_id.isalnum()) %}{{ raise_exception('Nine characters') }}{% endif %}",
    ],
    ids=["as in Gemma", "as in Mistral"],
)
def test_a_strict_chat_template_accepts_tool_results(tiny, tmp_path, rule):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    template = (
        "{% for m in messages if m.role != 'system' %}" + rule + "{{ m.content }}{% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "a"}]
    with Cluster(tmp_path) as cluster, cluster.openai() as openai:
        tools = [{"type": "function", "function": {"name": "look"}}]
        ask = partial(openai.chat.completions.create, model=str(tmp_path), tools=tools)
        called = ask(messages=messages, tool_choice="required").choices[0].message
        result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "b"}
        reply = ask(messages=[*messages, called, result, result], max_tokens=1)
    assert reply.usage.completion_tokens == 1
