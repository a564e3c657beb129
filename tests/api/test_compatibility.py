"""What OpenAI's and vLLM's clients count on: end tokens, options, errors and keep-alives."""

import json
import shutil
from urllib.request import Request, urlopen

import pytest
from openai import BadRequestError
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from phasesplit.core.errors import StartupError
from router import limits
from router.inputs.prompts import load_encoder
from tests.support.cluster import Cluster
from tests.support.models.checkpoints import EOS, edit_json, random_prompt
from tests.support.models.scripted import write_scripted
from tests.support.processes import phasesplit

ASK = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def rambler(tmp_path_factory):
    """A fine-tune whose configs name another EOS than its tokenizer, and which goes on past it."""
    folder, reply = tmp_path_factory.mktemp("rambler"), "Hello there.<|im_start|>user Again END now"
    write_scripted(folder, "{{ messages }}", {None: reply}, special=["<|im_start|>"])
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=0)
    with Cluster(folder, 0, 0, 1) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "Hello there.user Again END now"),
        ({"stop": [""]}, "Hello there.user Again END now"),
        ({"stop": ["<|im_start|>"]}, "Hello there."),
        ({"stop": [".<|im_start|>user"]}, "Hello there"),
        ({"stop": ["<|im_start|>assistant"]}, "Hello there.user Again END now"),
        ({"skip_special_tokens": False}, "Hello there.<|im_start|>user Again END now"),
        ({"stop": ["END"], "include_stop_str_in_output": True}, "Hello there.user Again END"),
        (
            {"skip_special_tokens": False, "include_stop_str_in_output": True},
            "Hello there.<|im_start|>user Again END now</s>",
        ),
    ],
)
def test_where_a_reply_ends_and_what_its_text_keeps(rambler, options, text):
    with rambler.openai() as openai:
        (choice,) = openai.chat.completions.create(
            model="", messages=ASK, max_tokens=40, verbosity="low", extra_body=options
        ).choices
    reply = rambler.client.chat(ASK, max_tokens=40, **options)

    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert (reply.text, reply.finish_reason) == (text, "stop")


def test_a_grammar_may_end_with_the_tokenizers_eos(rambler):
    reply = rambler.client.chat(ASK, choice=["a"], logit_bias={EOS: 100})

    assert reply.token_ids[-1] == EOS


@pytest.mark.parametrize("prompt", [[5] * 2048, [5] * 9000, "a b " * 2000, "x" * 100_000])
def test_a_prompt_over_the_context_has_openais_code_and_words(openai, tiny, prompt):
    words = "This model's maximum context length is 2048 tokens.*prompt is too long"
    with pytest.raises(BadRequestError, match=words) as raised:
        openai.completions.create(model=str(tiny), prompt=prompt)

    assert raised.value.code == "context_length_exceeded"


def test_truncate_prompt_tokens_keeps_the_end(server, openai, tiny):
    prompt, options = random_prompt(5000), {"max_tokens": 4, "temperature": 0, "ignore_eos": True}

    reply = server.client.generate(prompt, truncate_prompt_tokens=30, **options)
    filled = openai.completions.create(
        model=str(tiny),
        prompt="a b " * 3000,
        max_tokens=1,
        extra_body={"truncate_prompt_tokens": -1},
    )

    assert reply.token_ids == tiny.greedy(prompt[-30:], 4)
    assert filled.usage.prompt_tokens == 2047


def test_priority_is_taken_within_its_range(openai, tiny):
    options = {"model": str(tiny), "prompt": [5], "max_tokens": 1}

    assert openai.completions.create(**options, extra_body={"priority": -3}).choices
    with pytest.raises(BadRequestError, match="priority is 1099511627776"):
        openai.completions.create(**options, extra_body={"priority": 1 << 40})


def test_a_continued_message_keeps_the_space_before_its_next_word(server):
    messages, the = [*ASK, {"role": "assistant", "content": "in"}], {313: 100}

    continued = server.client.chat(
        messages, continue_final_message=True, logit_bias=the, max_tokens=1
    )

    assert continued.text == " the"
    assert server.client.chat(messages, logit_bias=the, max_tokens=1).text == "the"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": ASK, "max_tokens": 2}),
        ("responses", {"input": ASK, "max_output_tokens": 2}),
    ],
)
def test_a_stream_that_waits_gets_comments(split, monkeypatch, path, body):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.02)
    split.gates["prefill-0"].close()
    request = Request(f"{split.url}/v1/{path}", json.dumps(body | {"stream": True}).encode())

    with urlopen(request, timeout=30) as response:
        comments = (line for line in response if line.startswith(b":"))
        assert [next(comments), next(comments)] == [b": keep-alive\n"] * 2
        split.gates["prefill-0"].open()
        assert b"data: " in response.read()


def test_a_chat_template_replaces_the_models_in_the_router_and_its_sandbox(tiny):
    template = "{# " + "long " * 20_000 + "#}own {{ messages[0].content }}"
    expected = AutoTokenizer.from_pretrained(tiny.folder).encode("own hello")[1:]

    with Cluster(tiny, 0, 0, 0, chat_template=template) as cluster:
        for padding in ("", " " * limits.MAX_THREAD_BYTES):
            body = (json.dumps({"messages": ASK}) + padding).encode()
            assert json.loads(cluster.http("/tokenize", body)[2])["tokens"] == expected


def test_a_bad_chat_template_is_reported_at_start_up(tiny, tmp_path):
    flags = ("--prefill", "127.0.0.1:1", "--decode", "127.0.0.1:2", "--port", "0")
    missing = phasesplit("router", str(tiny), *flags, "--chat-template", tmp_path / "none.jinja")

    assert (missing.returncode, "Traceback" in missing.stderr) == (2, False)
    assert "--chat-template" in missing.stderr
    with pytest.raises(StartupError, match="not valid Jinja, at line 2"):
        load_encoder(tiny.folder, None, "fine\n{% if %}")


@pytest.mark.parametrize("name", ["tokenizer.model", "tekken.json"])
def test_a_tokenizer_that_cannot_be_converted_names_the_cause(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr("router.inputs.prompts.find_spec", lambda _: None)
    shutil.copy(tiny.folder / "config.json", tmp_path)
    (tmp_path / name).write_text("?")

    with pytest.raises(StartupError, match=f"it has {name} but no tokenizer.json"):
        load_encoder(tmp_path, None)


def test_tokenizer_json_is_used_beside_tekken_even_with_mistral_common(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    edit_json(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    (folder / "tekken.json").write_text("{}")
    # This is how transformers behaves when mistral-common is installed.
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )

    assert load_encoder(folder, None).encode_text("the", 10) == [1, 313]
