"""Tool calls on a template that has no tools. Forced ones come from a random model."""

import enum
import json
import shutil
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from openai import BadRequestError
from pydantic import UUID4, BaseModel, Field, TypeAdapter, WithJsonSchema, create_model

from router.reply_formats import HERMES, ReplySpec, ReplyStart
from tests.support.chat_formats import parse, splits
from tests.support.cluster import Cluster
from tests.support.models.scripted import write_scripted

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
    spec = ReplySpec(HERMES, ReplyStart.AFTER_REASONING, {"weather": {}, "time": {}})
    for pieces in splits(text):
        assert parse(spec, pieces) == ("", content, calls)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model that answers a script's name with that script."""
    cues = {f"<|{name}|>": text for name, (text, _, _) in SCRIPTS.items()}
    template = "{% for m in messages %}<|{{ m.content }}|>{% endfor %}"
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), template, cues)
    with Cluster(folder) as cluster, cluster.openai() as client:
        yield client


def whole_and_streamed(openai, **options):
    whole = openai.chat.completions.create(**options).choices[0]
    with openai.chat.completions.stream(**options) as stream:
        return whole, stream.get_final_completion().choices[0]


def calls_in(choice):
    functions = (call.function for call in choice.message.tool_calls or ())
    return [(function.name, json.loads(function.arguments)) for function in functions]


@pytest.mark.parametrize("script", SCRIPTS)
def test_auto_through_openais_client(scripted, script):
    _, content, calls = SCRIPTS[script]
    messages = [{"role": "user", "content": script}]

    for choice in whole_and_streamed(scripted, model="", messages=messages, tools=TOOLS):
        assert (choice.message.content or "", calls_in(choice)) == (content, calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_none_leaves_a_call_as_text_and_parallel_calls_can_be_turned_off(scripted):
    messages = [{"role": "user", "content": (script := "text and two calls")}]
    options = {"model": "", "messages": messages, "tools": TOOLS}

    for choice in whole_and_streamed(scripted, tool_choice="none", **options):
        assert (choice.message.content, calls_in(choice)) == (SCRIPTS[script][0], [])
    for choice in whole_and_streamed(scripted, parallel_tool_calls=False, **options):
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


def ask(openai, tiny, seed=0, **options):
    return openai.chat.completions.create(model=str(tiny), messages=ASK, seed=seed, **options)


def tool_of(parameters, **more):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **more}}


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(openai, tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    options = {"tools": TOOLS[:1], "response_format": format, "parallel_tool_calls": False}

    called = ask(openai, tiny, logit_bias={3 + ord("<"): 100}, **options).choices[0]
    answered = ask(openai, tiny, logit_bias={3 + ord("<"): -100}, **options).choices[0]

    jsonschema.validate(calls_in(called)[0][1], PARAMETERS)
    jsonschema.validate(json.loads(answered.message.content), schema)
    assert (called.finish_reason, answered.finish_reason) == ("tool_calls", "stop")


@pytest.mark.parametrize("seed", range(3))
def test_a_forced_tool_with_no_properties_gets_no_arguments(openai, tiny, seed):
    tools = [tool_of({"type": "object", "properties": {}})]
    # Left free, this bias would open a key.
    reply = ask(openai, tiny, seed, tools=tools, tool_choice="required", logit_bias={37: 100})

    assert calls_in(reply.choices[0]) == [("f", {})]


@pytest.mark.parametrize("seed", range(3))
def test_allowed_tools_narrows_a_forced_call(openai, tiny, seed):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}

    reply = ask(openai, tiny, seed, tools=TOOLS, tool_choice=choice)

    assert calls_in(reply.choices[0]) == [("time", {})]
    assert (
        reply.usage.prompt_tokens
        == ask(openai, tiny, tools=TOOLS, max_tokens=1).usage.prompt_tokens
    )


class Colour(enum.Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


UNENFORCEABLE = {
    "set": set[str],
    "keyed by an enum": dict[Colour, int],
    "path": Path,
    "uuid4": UUID4,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "lookahead": Annotated[str, WithJsonSchema({"type": "string", "pattern": "^(?!x).*$"})],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "float32": Annotated[float, Field(ge=-3.4e38, le=3.4e38)],
    "large step": Annotated[int, Field(multiple_of=2**33)],
    "bracket in a class": Annotated[str, WithJsonSchema({"pattern": r"^[^[\]]+$"})],
    "literal brace": Annotated[str, WithJsonSchema({"pattern": "^{[a-z]+}$"})],
    "surrogates": Annotated[str, WithJsonSchema({"pattern": r"^[^\ud800-\udfff]$"})],
}


@pytest.mark.parametrize("kind", UNENFORCEABLE)
def test_a_keyword_that_cannot_be_enforced_is_relaxed_unless_strict(openai, tiny, kind):
    inner = create_model("Inner", fine=int, odd=UNENFORCEABLE[kind], again=("Inner | None", None))
    schema = create_model("Outer", ok=bool, inner=inner).model_json_schema()

    def as_tool(strict):
        tools = [TOOLS[0], tool_of(schema, strict=strict)]
        choice = "auto" if strict else {"type": "function", "function": {"name": "f"}}
        return ask(openai, tiny, tools=tools, tool_choice=choice, max_tokens=60).choices[0].message

    def as_format(strict):
        format = {"name": "answer", "schema": schema, "strict": strict}
        options = {"response_format": {"type": "json_schema", "json_schema": format}}
        return ask(openai, tiny, max_tokens=20, **options).choices[0].message

    assert as_tool(False).tool_calls[0].function.arguments.startswith('{"ok": ')
    assert as_format(False).content.startswith('{"ok": ')
    with pytest.raises(BadRequestError, match=r"parameters of f, at the field inner\.odd,"):
        as_tool(True)
    with pytest.raises(BadRequestError, match=r"format, at the field inner\.odd,"):
        as_format(True)


@pytest.mark.parametrize("pattern", [r"^[{(?=]{2}\{\[$", r"^\p{Lu}{1,3}$", r"^(?:\u00e9|\\b)$"])
def test_a_pattern_that_can_be_enforced_is_kept_without_strict(openai, tiny, pattern):
    format = {"name": "answer", "schema": {"type": "string", "pattern": pattern}}

    reply = ask(openai, tiny, response_format={"type": "json_schema", "json_schema": format})

    expected = TypeAdapter(Annotated[str, Field(pattern=pattern)])
    expected.validate_json(reply.choices[0].message.content)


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
