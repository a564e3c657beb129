"""Reasoning and tool calls in each model family's format: parsed, constrained and sent back."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest

from phasesplit.model.vocabulary import compile_grammar
from router.inputs.chat.conversation import Conversation, Tool, call_of, message_of
from router.inputs.options import RequestOptions
from router.inputs.validation import CallContext, Validator
from router.outputs.parsing.reply_parser import ReplyParser
from tests.support.chat_formats import (
    CALLS,
    OWN,
    PUBLISHED,
    TOOLS,
    WEATHER,
    WEATHER_SCHEMA,
    parse,
    sample_of,
    splits,
    template_of,
)
from tests.support.cluster import Cluster
from tests.support.models.checkpoints import EOS
from tests.support.models.scripted import write_chat_tokenizer, write_scripted

ASK = [{"role": "user", "content": "weather?"}]
CONTEXT = CallContext(b"", 1 << 20, 1 << 20, (), "")
FREE = [Tool("weather", None, WEATHER_SCHEMA), Tool("time")]
STRICT = [replace(each, strict=True) for each in FREE]
ANSWER = {"type": "object", "properties": {"name": {"enum": ["<tool_call>", "time"]}}}
ANSWER |= {"required": ["name"], "additionalProperties": False}
THINKING = {"enable_thinking": True}


@pytest.fixture(scope="module")
def validator_of(tmp_path_factory):
    @cache
    def load(name):
        folder, sample = tmp_path_factory.mktemp("format"), sample_of(name)
        write_chat_tokenizer(folder, template_of(name), sample.special, sample.added)
        return Validator(folder, prefix_cache=False)

    return load


def validated(validator, tools=(), schema=None, messages=ASK, **more):
    conversation = Conversation(messages, list(tools), **{"template_arguments": THINKING} | more)
    options = RequestOptions(json_schema=schema and json.dumps(schema))
    return validator.validate([conversation], options, CONTEXT)


@pytest.mark.parametrize("name", OWN + PUBLISHED)
def test_a_reply_parses_the_same_split_at_any_position(validator_of, name):
    sample, spec = sample_of(name), validated(validator_of(name), FREE).text.reply

    for pieces in splits(sample.reply):
        assert parse(spec, pieces) == sample.parsed


@pytest.mark.parametrize("name", OWN)
def test_arguments_stream_before_their_call_ends(validator_of, name):
    parser = ReplyParser(validated(validator_of(name), FREE).text.reply)

    parts = parser.add(sample_of(name).reply.partition("Zü")[0] + "Zü", is_last=False)

    assert (parts[-1].name, parts[-1].text) == ("weather", '{"city": "Zü')


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_call_as_the_template_writes_it_is_read_back(validator_of, name):
    validator, nested = validator_of(name), WEATHER | {"days": [{"a": None, "b": "x, y: z"}, 1.5]}
    call = message_of("assistant", "", tool_calls=[call_of("a" * 9, "weather", nested)])
    history = Conversation([*ASK, call], FREE, add_generation_prompt=False)
    written = validator.encoder.template.render(history).text.rpartition("weather?")[2]
    # Llama's calls begin the reply. The others' may follow anything, such as the turn's header.
    written = written.rpartition("<|end_header_id|>")[2].rpartition("</think>")[2]
    spec = validated(validator, FREE, reasoning_effort="none", template_arguments={}).text.reply

    assert parse(spec, [written])[2] == [("weather", nested)]


VARIATIONS = [
    ("qwen3", "Write <think> first.\n", ("", "Write <think> first.\n", [])),
    ("qwen3", "<think>\nCut short <", ("Cut short <", "", [])),
    ("qwen3_6", "a</think><tool_call>\n<function=rm>", ("a", "<tool_call>\n<function=rm>", [])),
    (
        "qwen3_6",
        "</think><tool_call><function=weather><parameter=zip>\nNone\n</parameter>"
        "<parameter=metric>True</parameter><parameter=new>a b</parameter></function></tool_call>",
        ("", "", [("weather", {"zip": None, "metric": True, "new": "a b"})]),
    ),
    (
        "qwen3_6",
        '</think><tool_call>\n<function=weather>\n<parameter=days>["</parameter>"]</parameter>\n'
        "<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        ("", "", [("weather", {"days": ["</parameter>"], "city": "Oslo"})]),
    ),
    (
        "mistral_nemo",
        '[TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "abcdefghi"}]\nDone.',
        ("", "\nDone.", CALLS[1:]),
    ),
    ("ministral3", "[TOOL_CALLS]time[CALL_ID]abcdefghi[ARGS]{}", ("", "", CALLS[1:])),
    ("llama3_1", '{"type": "function", "name": "time", "parameters": "{}"}', ("", "", CALLS[1:])),
    ("granite3", "<think>a</think><response>b c</response>", ("a", "b c", [])),
    ("gptoss", " to=functions.time<|channel|>commentary json<|message|>{}", ("", "", CALLS[1:])),
    (
        "gptoss",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b c",
        ("a", "b c", []),
    ),
    (
        "gptoss",
        "<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant to=functions.time<|channel|>commentary<|message|>{}",
        ("", "Looking.", CALLS[1:]),
    ),
]


@pytest.mark.parametrize(("name", "reply", "expected"), VARIATIONS)
def test_variations_that_models_write(validator_of, name, reply, expected):
    spec = validated(validator_of(name), FREE).text.reply

    for pieces in splits(reply):
        assert parse(spec, pieces) == expected


@pytest.mark.parametrize("name", OWN)
def test_a_reply_cut_short_anywhere_parses_to_a_prefix(validator_of, name):
    spec, reply = validated(validator_of(name), FREE).text.reply, sample_of(name).reply

    def arguments(text):
        return "".join(p.text for p in ReplyParser(spec).add(text, True) if p.kind == "arguments")

    whole = arguments(reply)
    for cut in range(len(reply)):
        # The start of a closing marker may be left at the end of a string.
        assert whole.startswith(arguments(reply[:cut]).partition("<")[0].removesuffix("\\n"))


def accepts(validator, valid, reply):
    matcher = compile_grammar(validator.vocabulary, valid.grammar.text)
    ids = validator.encoder.tokenizer.encode(reply, add_special_tokens=False).ids
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("name", OWN + PUBLISHED)
def test_strict_tools_allow_the_models_own_format_and_no_wrong_argument(validator_of, name):
    validator, sample = validator_of(name), sample_of(name)
    valid = validated(validator, STRICT)

    assert accepts(validator, valid, sample.reply)
    assert parse(valid.text.reply, [sample.reply]) == sample.parsed
    assert not accepts(validator, valid, sample.reply.replace("[1, 2]", "[1, 3]"))


@pytest.mark.parametrize("name", OWN + PUBLISHED)
def test_parallel_calls_are_all_read_when_the_answer_has_a_format(validator_of, name):
    validator, sample = validator_of(name), sample_of(name)
    valid = validated(validator, FREE, ANSWER)
    # With a format, no text may come before the calls.
    reply = sample.reply.replace("Let me look.\n", "").replace("Looking.", "")

    assert accepts(validator, valid, reply)
    for pieces in splits(reply):
        assert parse(valid.text.reply, pieces) == (sample.reasoning, "", CALLS[: sample.num_calls])


def test_llama_may_answer_in_text_or_json_but_a_bare_call_is_constrained(validator_of):
    validator = validator_of("llama3_1")
    call = sample_of("llama3_1").reply.removeprefix("<|python_tag|>")
    free, formatted = validated(validator, STRICT), validated(validator, STRICT, ANSWER)

    for valid, answer in ((free, '{"name": "Ada"} is JSON'), (formatted, '{"name": "time"}')):
        assert accepts(validator, valid, answer)
        assert parse(valid.text.reply, [answer]) == ("", answer, [])
        assert accepts(validator, valid, call)
        assert parse(valid.text.reply, [call])[2] == CALLS
        assert not accepts(validator, valid, call.replace("true", "1"))


def random_reply(validator, valid, markup, seed):
    """Follow the grammar at random, with a liking for whole pieces of markup, so that texts end."""
    tokenizer, generator = validator.encoder.tokenizer, random.Random(seed)
    matcher, ids = compile_grammar(validator.vocabulary, valid.grammar.text), []
    liked = [tokenizer.encode(each, add_special_tokens=False).ids for each in markup if each]
    while True:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.get_error()
        if mask[EOS] and (mask.sum() == 1 or generator.random() < 0.05):
            return tokenizer.decode([1, *ids], skip_special_tokens=False).removeprefix("<s>")
        piece = generator.choice(liked)
        if generator.random() < 0.5 or matcher.validate_tokens(piece) < len(piece):
            piece = [generator.choice([int(each) for each in mask.nonzero()[0] if each != EOS])]
        matcher.consume_tokens(piece)
        ids += piece


RICH_SCHEMA = {
    "type": "object",
    "$defs": {"Unit": {"type": "string", "enum": ["c", "1"]}},
    "properties": {
        "unit": {"$ref": "#/$defs/Unit"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "note": {"type": ["string", "null"]},
        "pair": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    },
    "required": ["code"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "strict": {},
    "forced": {"tool_choice": "required"},
    "format": {"schema": ANSWER},
}


@pytest.mark.parametrize("kind", CONSTRAINTS)
@pytest.mark.parametrize("name", OWN)
def test_whatever_a_grammar_allows_parses_to_valid_calls_or_a_valid_answer(
    validator_of, name, kind
):
    validator, tools = validator_of(name), [STRICT[0], Tool("rich", None, RICH_SCHEMA, strict=True)]
    valid = validated(validator, tools, **CONSTRAINTS[kind])
    format, num_calls = valid.text.reply.format, 0
    markup = [*format.reasoning_markup, *format.call_markup, '"', "\n</parameter>"]

    for seed in range(12):
        reply = random_reply(validator, valid, markup, seed)
        _, content, calls = parse(valid.text.reply, [reply])

        num_calls += len(calls)
        for called, arguments in calls:
            jsonschema.validate(arguments, WEATHER_SCHEMA if called == "weather" else RICH_SCHEMA)
        if kind == "forced":
            assert (content, len(calls)) == ("", 1), reply
        elif kind == "format" and calls:
            assert not content, reply
        elif kind == "format":
            jsonschema.validate(json.loads(content), ANSWER)
    assert num_calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "r1_distill", *PUBLISHED[:2]])
def test_a_format_begins_after_the_reasoning_unless_that_is_turned_off(validator_of, name):
    validator, answer = validator_of(name), '{"name": "time"}'
    reply = "<think>\n" * name.endswith("qwen3") + f"Let me see.\n</think>\n\n{answer}"
    valid = validated(validator, schema=ANSWER)
    without = validated(validator, schema=ANSWER, reasoning_effort="none", template_arguments={})

    assert accepts(validator, valid, reply)
    assert parse(valid.text.reply, [reply]) == ("Let me see.", answer, [])
    assert (accepts(validator, without, reply), accepts(validator, without, answer)) == (
        False,
        True,
    )


def calls_in(calls):
    return [(each.name, json.loads(each.arguments)) for each in calls]


@pytest.mark.parametrize("name", OWN + PUBLISHED)
def test_a_scripted_model_reads_the_same_on_every_api_and_its_reply_is_taken_back(tmp_path, name):
    sample, more = sample_of(name), {"chat_template_kwargs": THINKING}
    write_scripted(tmp_path, template_of(name), {None: sample.reply}, sample.special, sample.added)
    options = {"model": "", "tools": TOOLS, "extra_body": more}

    with Cluster(tmp_path, 0, 0, 1) as cluster, cluster.openai() as openai:
        whole = openai.chat.completions.create(messages=ASK, **options)
        with openai.chat.completions.stream(messages=ASK, **options) as stream:
            streamed = stream.get_final_completion()
        over_grpc = cluster.client.chat(ASK, tools=TOOLS, **more)
        reply = whole.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"result-of-{call.function.name}"}
            for call in reply.tool_calls
        ]
        history = [*ASK, reply.model_dump(exclude_none=True), *results]
        again = openai.chat.completions.create(messages=history, max_tokens=1, **options)
        again_over_grpc = cluster.client.chat(
            [*ASK, over_grpc.message]
            + [
                r | {"tool_call_id": c.id}
                for r, c in zip(results, over_grpc.tool_calls, strict=True)
            ],
            tools=TOOLS,
            max_tokens=1,
            **more,
        )
        tokens = json.loads(cluster.http("/tokenize", {"messages": history, "tools": TOOLS})[2])
        prompt = json.loads(cluster.http("/detokenize", {"tokens": tokens["tokens"]})[2])["prompt"]

    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        calls = calls_in(each.function for each in message.tool_calls)
        reasoning = getattr(message, "reasoning_content", "")
        assert (reasoning, message.content or "", calls) == sample.parsed
        assert choice.finish_reason == over_grpc.finish_reason == "tool_calls"
    parsed = (over_grpc.reasoning_content, over_grpc.text, calls_in(over_grpc.tool_calls))
    assert parsed == sample.parsed
    reasoning_tokens = whole.usage.completion_tokens_details.reasoning_tokens
    assert reasoning_tokens == over_grpc.reasoning_tokens < whole.usage.completion_tokens
    assert bool(reasoning_tokens) == bool(sample.reasoning)
    assert abs(again.usage.prompt_tokens - again_over_grpc.usage.prompt_tokens) <= 8  # Their ids.
    kept_reasoning = sample.reasoning * ("r1" not in name)  # R1's template drops it.
    for text in (kept_reasoning, sample.content, "007", *(each["content"] for each in results)):
        assert text in prompt
