"""Structured output: turns a JSON schema, a regex or a list of choices into a grammar."""

import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from router.inputs.options import RequestOptions
from router.inputs.schema_limits import check_regex, check_schema
from router.limits import MAX_CHOICE_TEXTS, MAX_FORMAT_CHARS, check_count

# JSON whitespace is fixed, because a model that may choose it can generate it without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(options: RequestOptions) -> str:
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
        return from_rules(f"start: {json_rule(schema)}")
    if regex is not None:
        check_regex(regex)
        return from_rules(f"start: /{regex_to_lark(regex)}/")
    if choices:
        # One terminal, because a rule may have only 2,000 alternatives.
        return from_rules("start: CHOICE", "CHOICE: " + " | ".join(map(literal, choices)))
    return ""


def from_rules(*rules: str) -> str:
    # With forcing, llguidance tokenizes literal text, and "<|im_end|>" would become that token.
    return LLMatcher.grammar_from_lark("\n".join(['%llguidance {"no_forcing": true}', *rules]))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise InvalidRequest("A schema must be a JSON object.")
    check_schema(schema)
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def check_size(characters: int) -> None:
    if characters > MAX_FORMAT_CHARS:
        raise InvalidRequest(
            f"The reply's format has {characters} characters. The limit is {MAX_FORMAT_CHARS}."
        )
