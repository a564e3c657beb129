"""Structured output: turns a JSON schema, a regex or a list of choices into a grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from phasesplit.model.vocabulary import compile_grammar
from router.inputs.options import RequestOptions
from router.inputs.schema_faults import faulty_field, relaxed
from router.inputs.schema_limits import check_regex, check_schema
from router.inputs.schema_refs import Schema
from router.limits import MAX_CHOICE_TEXTS, MAX_FORMAT_CHARS, check_count

# JSON whitespace is fixed, because a model that may choose it can generate it without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_FORMAT_LABEL = "The reply's format"


class Grammar(NamedTuple):
    text: str
    schemas: Mapping[str, str]
    """The JSON schemas in it, each under the words that name it in an error."""


def grammar_of(options: RequestOptions) -> str:
    """The grammar of a reply that is structured output from its first token, or ""."""
    answer = answer_rule(options)
    return alone(answer).text if answer else ""


def alone(answer: Grammar) -> Grammar:
    return answer._replace(text=from_rules("start: answer", answer.text))


def answer_rule(options: RequestOptions) -> Grammar | None:
    """The structured output that the options ask for, as a rule with the name `answer`."""
    schema_text, regex, choices = options.json_schema, options.regex, options.choice
    if (schema_text is not None) + (regex is not None) + bool(choices) > 1:
        raise InvalidRequest("Give only one of a JSON schema, a regex and a choice.")
    check_count("texts to choose from", len(choices), MAX_CHOICE_TEXTS)
    check_size(len(schema_text or regex or "") + sum(map(len, choices)))
    if schema_text is not None:
        try:
            schema = from_json(schema_text, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequest(f"The schema is not JSON: {error}.") from None
        schema = enforced(schema, options.is_schema_strict)
        return Grammar(f"answer: {json_rule(schema)}", {_FORMAT_LABEL: json.dumps(schema)})
    if regex is not None:
        check_regex(regex)
        return Grammar(f"answer: /{regex_to_lark(regex)}/", {})
    if choices:
        # One terminal, because a rule may have only 2,000 alternatives.
        return Grammar("answer: CHOICE\nCHOICE: " + " | ".join(map(literal, choices)), {})
    return None


def check_compiles(vocabulary: LLTokenizer, grammar: Grammar) -> None:
    """Compile a grammar and compute its first mask. Call this only in the sandbox."""

    def error_of(text: str) -> str:
        matcher = compile_grammar(vocabulary, text)
        matcher.compute_bitmask()
        return matcher.get_error().replace("NoExtensionBias", "nothing can match it")

    def compiles(schema: Schema) -> bool:
        return not error_of(from_rules(f"start: {json_rule(schema)}"))

    if not (error := error_of(grammar.text)):
        return
    where = _FORMAT_LABEL
    for label, text in grammar.schemas.items():
        if not compiles(schema := json.loads(text)):
            field = faulty_field(schema, compiles)
            where = f"{label}, at the field {field[:200]}," if field else label
            break
    # The library follows the cause with a listing of the grammar.
    cause = " ".join(re.split(r"\n +\d+ \| ", error[:2000])[0].split())
    cause = cause.rpartition("failed to compile JSON schema: ")[2][:300]
    cause = "oneOf cannot be enforced. Use anyOf." if "coerce_one_of" in cause else cause
    raise InvalidRequest(f"{where} cannot be used: {cause}")


def from_rules(*rules: str) -> str:
    # With forcing, llguidance tokenizes literal text, and "<|im_end|>" would become that token.
    return LLMatcher.grammar_from_lark("\n".join(['%llguidance {"no_forcing": true}', *rules]))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def enforced(schema: Any, is_strict: bool) -> Schema:
    """Check a schema's size, and add llguidance's options. Unless it is strict, relax it."""
    if not isinstance(schema, dict):
        raise InvalidRequest("A schema must be a JSON object.")
    check_schema(schema)
    if is_strict:
        return schema | {"x-guidance": _LAYOUT}
    return {**relaxed(schema), "x-guidance": _LAYOUT | _LENIENT}


def json_rule(schema: Schema) -> str:
    """`schema` is from `enforced`, or is a part of one that is."""
    return f"%json {json.dumps(schema)}"


def check_size(characters: int) -> None:
    if characters > MAX_FORMAT_CHARS:
        raise InvalidRequest(
            f"The reply's format has {characters} characters. The limit is {MAX_FORMAT_CHARS}."
        )
