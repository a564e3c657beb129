"""Replies held to a format. The tiny model is random, so only the grammar can make them valid."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from pydantic import BaseModel

from phasesplit import InvalidRequest
from phasesplit.engine import grammar_masks
from tests.support.cluster import Cluster
from tests.support.models.gpu_like import gpu_like

ASK = [{"role": "user", "content": "go on"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "b", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
WHITESPACE = dict.fromkeys([3 + 9, 3 + 10, 3 + 32, 259], 100)


@pytest.mark.parametrize("seed", range(8))
def test_a_schema_holds_from_the_first_token_and_across_the_hand_off(split, seed):
    reply = split.client.chat(ASK, json_schema=SCHEMA, seed=seed)

    assert (reply.finish_reason, reply.route.kv_bytes > 0) == ("stop", True)
    jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_model_that_loops_on_whitespace_still_finishes(server):
    reply = server.client.chat(
        ASK, json_schema=SCHEMA, logit_bias=WHITESPACE, max_tokens=200, seed=0
    )

    assert reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.text), SCHEMA)


@pytest.mark.parametrize("seed", range(4))
def test_a_regex_and_a_choice(server, seed):
    pattern, choices = r" ?[a-c]{2}-[0-9]{3}é", [" the", "no", 'say "so"\n']

    assert re.fullmatch(pattern, server.client.chat(ASK, regex=pattern, seed=seed).text)
    assert server.client.generate("a", choice=choices, seed=seed).text in choices


def test_text_that_spells_a_special_token_and_thousands_of_choices(server):
    text, labels = "a</s>/b", [f"label {number}" for number in range(5000)]

    assert server.client.generate("a", choice=[text]).text == text
    assert server.client.generate("a", regex=text).text == text
    assert json.loads(server.client.generate("a", json_schema={"const": text}).text) == text
    assert server.client.generate("a", choice=labels).text in labels


def test_greedy_takes_the_likeliest_token_that_is_allowed(server, tiny):
    digits = range(3 + ord("0"), 3 + ord("9") + 1)
    allowed = {"prefix_allowed_tokens_fn": lambda *_: list(digits)}

    reply = server.client.generate([5, 9], regex="[0-9]{12}", temperature=0)

    assert reply.token_ids == [*tiny.greedy([5, 9], 12, **allowed), 2]


def test_with_two_steps_in_flight_the_tokens_are_the_same(server, tiny):
    with Cluster(tiny, backend=gpu_like) as overlapped:
        replies = [
            each.client.chat(ASK, json_schema=SCHEMA, seed=3) for each in (server, overlapped)
        ]

    assert replies[0].token_ids == replies[1].token_ids


def test_openais_formats_and_vllms(openai, tiny):
    class Pet(BaseModel):
        is_tame: bool
        friend: "Pet | None"

    options = {"model": str(tiny), "messages": ASK, "seed": 0}

    def content(**more):
        return openai.chat.completions.create(**options, **more).choices[0].message.content

    parsed = openai.chat.completions.parse(**options, response_format=Pet)
    assert isinstance(parsed.choices[0].message.parsed, Pet)
    closing = {str(3 + ord(mark)): 20 for mark in '"}'}
    assert (
        type(json.loads(content(response_format={"type": "json_object"}, logit_bias=closing)))
        is dict
    )
    assert content(extra_body={"guided_choice": ["yes", "no"]}) in ("yes", "no")
    assert content(extra_body={"structured_outputs": {"regex": "[0-9]{4}"}}).isdigit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"type": "colour"}}, "colour"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"regex": "("}, "cannot be used"),
        ({"choice": []}, "one or more"),
        ({"regex": "a", "choice": ["a"]}, "only one"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos and min_tokens cannot"),
    ],
)
def test_a_broken_format_is_refused(server, options, message):
    with pytest.raises(InvalidRequest, match=message):
        next(server.client.stream("a", **options))


def test_other_streams_go_on_while_a_worker_compiles_a_grammar(server, tiny, monkeypatch):
    module = "phasesplit.engine.grammar_masks"
    compile_grammar, entered, released = (
        grammar_masks.compile_grammar,
        threading.Event(),
        threading.Event(),
    )

    def held(*arguments):
        entered.set()
        assert released.wait(60)
        return compile_grammar(*arguments)

    monkeypatch.setattr(f"{module}.compile_grammar", held)
    with ThreadPoolExecutor() as pool:
        guided = pool.submit(server.client.generate, "a", choice=[module])
        entered.wait()
        plain = server.client.generate([5], max_tokens=9, temperature=0, ignore_eos=True)
        released.set()
    assert (plain.token_ids, guided.result().text) == (tiny.greedy([5], 9), module)
