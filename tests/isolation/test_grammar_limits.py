"""Static bounds on schemas, regexes and choices."""

import json
import random
from typing import Literal

import pytest
from pydantic import BaseModel

from phasesplit import InvalidRequest
from router import limits
from router.inputs.grammars import grammar_of
from router.inputs.options import RequestOptions

NULL = {"type": "null"}
LINKS = {
    "$ref": (1, lambda ref: ref),
    "properties": (2, lambda ref: {"type": "object", "properties": {"a": ref}}),
    "additionalProperties": (2, lambda ref: {"additionalProperties": ref}),
    "patternProperties": (2, lambda ref: {"patternProperties": {"^a$": ref}}),
    "items": (2, lambda ref: {"items": ref}),
    "prefixItems": (2, lambda ref: {"prefixItems": [ref]}),
    "anyOf": (2, lambda ref: {"anyOf": [ref, NULL]}),
    "allOf": (2, lambda ref: {"allOf": [ref]}),
}
"""Ways for one definition to lead to the next, each with the levels that it adds."""
TOO_DEEP = rf"\d+ levels deep .* The limit is {limits.MAX_SCHEMA_REF_DEPTH}"


def ref(index):
    return {"$ref": f"#/$defs/d{index}"}


def chain(length, link, last=NULL):
    definitions = {f"d{index}": link(ref(index + 1)) for index in range(length)}
    return {"$defs": {**definitions, f"d{length}": last}, **ref(0)}


def check(schema):
    return grammar_of(RequestOptions(json_schema=json.dumps(schema)))


@pytest.mark.parametrize(("levels", "link"), LINKS.values(), ids=LINKS)
def test_the_longest_legal_chain_compiles_and_a_longer_one_is_refused(server, levels, link):
    length = (limits.MAX_SCHEMA_REF_DEPTH - 2) // levels

    assert server.client.generate("a", json_schema=chain(length, link), max_tokens=3).token_ids
    with pytest.raises(InvalidRequest, match=TOO_DEEP):
        check(chain(length + 1, link))


def test_a_chain_of_a_thousand_objects_is_refused_by_both_apis_and_as_a_tool(server):
    schema = chain(1000, LINKS["properties"][1])
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    # The tool's description would not fit in the context, and be refused for that first.
    chat = {"messages": [{"role": "user", "content": "a"}], "truncate_prompt_tokens": 9}

    with pytest.raises(InvalidRequest, match="2002 levels deep"):
        server.client.generate("a", json_schema=schema)
    for fields in ({"guided_json": schema}, {"tools": [tool], "tool_choice": "required"}):
        status, _, text = server.http("/v1/chat/completions", chat | fields)
        assert (status, "2002 levels deep" in text) == (400, True)


def test_a_long_cycle_is_refused():
    with pytest.raises(InvalidRequest, match=TOO_DEEP):
        check(chain(1000, LINKS["items"][1], last=ref(0)))


@pytest.mark.parametrize(
    ("key", "names", "reference"),
    [
        ("d/~{}", {}, "#/$defs/d~1~0{}"),
        ("d {}", {}, "#/%24defs/d%20{}"),
        ("d{}", {"$anchor": "a{}"}, "#a{}"),
        ("d{}", {"$id": "#a{}"}, "#a{}"),
        ("d{}", {"$id": "urn:a:{}"}, "urn:a:{}"),
        ("d{}", {"$id": "/a/{}.json"}, "/b/../a/{}.json#"),
    ],
)
def test_every_form_of_reference_is_followed(key, names, reference):
    definitions = {
        key.format(index): {
            **{keyword: name.format(index) for keyword, name in names.items()},
            "items": {"$ref": reference.format(index + 1)},
        }
        for index in range(1000)
    }

    with pytest.raises(InvalidRequest, match=TOO_DEEP):
        check({"$defs": definitions, "$ref": reference.format(0)})


def test_a_pointer_is_followed_into_a_list_under_any_keyword():
    links = [{"items": {"$ref": f"#/examples/{index + 1}"}} for index in range(1000)]

    with pytest.raises(InvalidRequest, match=TOO_DEEP):
        check({"examples": links, "$ref": "#/examples/0"})


@pytest.mark.parametrize(
    "schema",
    [
        chain(40, lambda ref: {"allOf": [ref, ref]}, last={"pattern": "a"}),
        chain(40, lambda ref: {"type": "null", "anyOf": [ref, ref]}),
        chain(40, lambda ref: {"properties": dict.fromkeys("ab", ref | {"type": "object"})}),
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": ["b"]}]} for i in range(30)]},
        {"enum": [f"a{index}" for index in range(10_000)], "pattern": "a" * 50_000},
    ],
    ids=["allOf", "anyOf", "$ref with a keyword", "product of unions", "enum with a pattern"],
)
def test_a_schema_that_expands_too_far_is_refused(schema):
    message = rf"expands to \d+ characters .* limit is {limits.MAX_EXPANDED_SCHEMA_CHARS}"
    with pytest.raises(InvalidRequest, match=message):
        check(schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": dict.fromkeys(map(str, range(2049)), True)}, "2049 entries in one prop"),
        ({"patternProperties": dict.fromkeys(map(str, range(129)), True)}, "The limit is 128"),
        ({"required": list(map(str, range(2049)))}, "2049 entries in one required"),
        ({"oneOf": [NULL] * 5001}, "5001 entries in one oneOf. The limit is 5000"),
        ({"anyOf": [{"anyOf": [{}] * 5000}] * 10}, "more subschemas than the limit of 50000"),
        ({"items": {"pattern": ".?" * 4097}}, "4097 groups and quantifiers"),
        ({"patternProperties": {"(a|)" * 4097: True}}, "4097 groups and quantifiers"),
        (json.loads('{"items":' * 64 + "{}" + "}" * 64), "deeper than the limit of 64"),
        ({"$id": "a" * 3000}, "The limit is 2048"),
        ({"$ref": "//["}, "not a valid"),
    ],
)
def test_a_schema_past_a_limit_is_refused(schema, message):
    with pytest.raises(InvalidRequest, match=message):
        check(schema)


@pytest.mark.parametrize(
    "reference", ["#/nowhere", "#/enum/9", "#/enum/0/a", "#/enum/²", "#a", "urn:a:b", "", 5]
)
def test_a_reference_to_nothing_is_left_for_the_compiler_to_report(reference):
    assert check({"enum": [1], "$ref": reference})


def test_a_regex_that_would_exhaust_memory_in_mid_reply_is_refused(server):
    """The first mask is cheap, so a trial compilation passes this."""
    with pytest.raises(InvalidRequest, match=r"30000 groups and quantifiers .* limit is 4096"):
        server.client.generate("a", regex="0123456789" * 30 + ".?" * 30_000)


def test_escaped_operators_and_plain_alternatives_do_not_count():
    assert grammar_of(RequestOptions(regex=r"\(a\?|" * 10_000 + "(?:a)" * 4096))


def test_fifty_thousand_choices_are_served_and_a_million_are_refused(server):
    labels = [f"label {number}" for number in range(50_000)]

    assert server.client.generate("a", choice=labels).text in labels
    with pytest.raises(InvalidRequest, match=r"1000000 texts to choose from\. The limit is 100000"):
        grammar_of(RequestOptions(choice=[""] * 1_000_000))


class Number(BaseModel):
    kind: Literal["number"]
    value: float


class Operation(BaseModel):
    kind: Literal["add", "multiply"]
    operands: "list[Operation | Number]"
    otherwise: "Operation | None" = None


def api_model(num_types=400):
    """In the style of OpenAPI: types that extend a base, and refer to each other in cycles."""
    rng = random.Random(0)

    def definition():
        links = {f"link{i}": {"anyOf": [ref(rng.randrange(num_types)), NULL]} for i in range(3)}
        fields = {f"field{i}": {"type": "string", "description": "Text."} for i in range(8)}
        return {"allOf": [{"$ref": "#/$defs/base"}, {"properties": fields | links}]}

    base = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[a-z]+$"}}}
    return {"$defs": {"base": base, **{f"d{i}": definition() for i in range(num_types)}}, **ref(0)}


@pytest.mark.parametrize(
    "schema",
    [
        Operation.model_json_schema(),
        {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}},
        chain(60, lambda ref: {"properties": {"left": ref, "right": ref}}),
        chain(60, lambda ref: {"anyOf": [ref | {"description": "a"}, {"allOf": [ref]}]}),
        api_model(),
        {"type": "string", "enum": [f"city {number}" for number in range(10_000)]},
        {"type": "array", "items": {"type": "string", "maxLength": 2**31 - 1}, "maxItems": 10**9},
    ],
    ids=["syntax tree", "tree", "shared objects", "shared unions", "API", "enum", "large bounds"],
)
def test_recursive_and_large_schemas_are_served(server, schema):
    assert server.client.generate("a", json_schema=schema, max_tokens=8, seed=0).token_ids
