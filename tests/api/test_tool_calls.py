"""Forced calls come from the model. Free ones are scripted, as no small model makes them."""

import json
import shutil

import jsonschema
import pytest
from openai import BadRequestError

from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_io import StepOutput
from router.outputs.tool_calls import ToolCallParser
from tests.support.cluster import Cluster
from tests.support.models.checkpoints import EOS

ASK = [{"role": "user", "content": "weather?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]
TRICKY = {"city": 'Zü"}</tool_call>\\', "days": [1, {"a": None}]}


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


LLAMA = json.dumps({"name": "weather", "parameters": TRICKY})
BOTH = [("weather", TRICKY), ("time", {})]
SCRIPTS = {
    "Hermes": (hermes("weather", TRICKY), "", BOTH[:1]),
    "text and two calls": (
        f"Let me look.\n{hermes(*BOTH[0])}\n{hermes(*BOTH[1])}",
        "Let me look.",
        BOTH,
    ),
    "Llama 3": (LLAMA, "", BOTH[:1]),
    "Llama 3, two calls": (
        f'<|python_tag|>{LLAMA}; {{"name": "time", "parameters": {{}}}}',
        "",
        BOTH,
    ),
    "name last": (
        '<tool_call>{"arguments": {"a": 1}, "name": "time"}</tool_call>',
        "",
        [("time", {"a": 1})],
    ),
    "a brace left out": (f"{hermes(*BOTH[0]).replace(']}}', ']}')}{hermes(*BOTH[1])}", "", BOTH),
    "JSON about a function": ('{"name": "time", "is": 1}', '{"name": "time", "is": 1}', []),
    "an unknown function": (hermes("rm", {}), hermes("rm", {}), []),
    "other JSON": ('{"name": "Ada"} and 1 < 2 <tool', '{"name": "Ada"} and 1 < 2 <tool', []),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_call_reads_the_same_split_at_any_position(script):
    text, content, calls = SCRIPTS[script]
    for pieces in [*([text[:cut], text[cut:]] for cut in range(len(text))), list(text)]:
        parser = ToolCallParser({"weather", "time"})
        found = [each for piece in pieces for each in parser.add(piece, False)] + parser.add(
            "", True
        )

        def joined(index, found=found):
            return "".join(each.text for each in found if each.index == index)

        assert joined(None) == content
        assert [(each.name, json.loads(joined(each.index))) for each in found if each.name] == calls


@pytest.fixture
def say(server, monkeypatch):
    """Has the workers' tokens spell a text, a byte at a time."""

    def script(text):
        ids = [*(3 + byte for byte in text.encode()), EOS]
        for worker in server.workers.values():
            scheduler = worker.engine.scheduler

            def commit(step, _, took_s, scheduler=scheduler):
                tokens = [SampledToken(ids[piece.next_position]) for piece in step if piece.samples]
                type(scheduler).commit(scheduler, step, StepOutput(tokens), took_s)

            monkeypatch.setattr(scheduler, "commit", commit)

    return script


def whole_and_streamed(openai, **options):
    whole = openai.chat.completions.create(**options).choices[0]
    with openai.chat.completions.stream(**options) as stream:
        return whole, stream.get_final_completion().choices[0]


def calls_in(choice):
    functions = (call.function for call in choice.message.tool_calls or ())
    return [(function.name, json.loads(function.arguments)) for function in functions]


@pytest.mark.parametrize("script", SCRIPTS)
def test_auto_through_openais_client(openai, tiny, say, script):
    text, content, calls = SCRIPTS[script]
    say(text)

    for choice in whole_and_streamed(openai, model=str(tiny), messages=ASK, tools=TOOLS):
        assert (choice.message.content or "", calls_in(choice)) == (content, calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_none_leaves_a_call_as_text_and_parallel_calls_can_be_turned_off(openai, tiny, say):
    say(text := SCRIPTS["text and two calls"][0])
    options = {"model": str(tiny), "messages": ASK, "tools": TOOLS}

    for choice in whole_and_streamed(openai, tool_choice="none", **options):
        assert (choice.message.content, calls_in(choice)) == (text, [])
    for choice in whole_and_streamed(openai, parallel_tool_calls=False, **options):
        assert calls_in(choice) == BOTH[:1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [None, "weather", "time"])
def test_a_forced_call_is_valid_on_a_random_model(openai, tiny, name, seed):
    forced = {"type": "function", "function": {"name": name}} if name else "required"

    whole, streamed = whole_and_streamed(
        openai, model=str(tiny), messages=ASK, tools=TOOLS, tool_choice=forced, seed=seed
    )

    ((called, arguments),) = calls_in(whole)
    assert calls_in(streamed) == calls_in(whole)
    assert (called, whole.message.content) == (name or called, None)
    jsonschema.validate(arguments, PARAMETERS if called == "weather" else {"const": {}})


def test_forcing_a_function_that_is_not_offered_is_refused(openai, tiny):
    with pytest.raises(BadRequestError, match="not in tools"):
        openai.chat.completions.create(model=str(tiny), messages=ASK, tool_choice="required")


def test_a_format_that_would_rule_out_every_call_is_refused(openai, tiny):
    with pytest.raises(BadRequestError, match="tool_choice can only be"):
        openai.chat.completions.create(
            model=str(tiny), messages=ASK, tools=TOOLS, response_format={"type": "json_object"}
        )


@pytest.mark.parametrize("has_tool_template", [False, True])
def test_tools_calls_and_results_reach_the_prompt(tiny, tmp_path, has_tool_template):
    model = shutil.copytree(tiny.folder, tmp_path / "model")
    if has_tool_template:
        (model / "chat_template.jinja").write_text(
            "OWN {{ tools | tojson }} {{ messages | tojson }}"
        )
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "sleet"}
    messages = [*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result]

    with Cluster(model, 0, 0, 0) as cluster:
        ids = json.loads(cluster.http("/tokenize", {"messages": messages, "tools": TOOLS})[2])[
            "tokens"
        ]
        prompt = json.loads(cluster.http("/detokenize", {"tokens": ids})[2])["prompt"]

    assert all(part in prompt for part in ('"maxLength": 5', '{"city": "Oslo"}', "sleet"))
    assert ("<tools>" in prompt) != has_tool_template == prompt.startswith("OWN")
