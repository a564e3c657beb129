"""Structured output: turns a JSON schema, a regex or a list of choices into a checked grammar."""

import asyncio
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from phasesplit.model.vocabulary import compile_grammar
from router.inputs.options import RequestOptions

MAX_FORMAT_CHARS = 1 << 20
MAX_SCHEMA_DEPTH = 64
_CACHE_SIZE = 4096
# JSON whitespace is fixed, because a model that may choose it can generate it without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(options: RequestOptions) -> str:
    schema_text, regex, choices = options.json_schema, options.regex, options.choice
    if (schema_text is not None) + (regex is not None) + bool(choices) > 1:
        raise InvalidRequest("Give only one of a JSON schema, a regex and a choice.")
    check_size(len(schema_text or regex or "") + sum(map(len, choices)))
    if schema_text is not None:
        try:
            schema = from_json(schema_text, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequest(f"The schema is not JSON: {error}.") from None
        return from_rules(f"start: {json_rule(schema)}")
    if regex is not None:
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
    if not isinstance(schema, Mapping):
        raise InvalidRequest("A schema must be a JSON object.")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [each for values in children for each in values if isinstance(each, dict | list)]
    if level:
        raise InvalidRequest(f"The schema is nested deeper than the limit of {MAX_SCHEMA_DEPTH}.")
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def check_size(characters: int) -> None:
    if characters > MAX_FORMAT_CHARS:
        raise InvalidRequest(
            f"The reply's format has {characters} characters. The limit is {MAX_FORMAT_CHARS}."
        )


class GrammarChecker:
    """Compiles each grammar in the router, so that a bad one is refused before it is queued."""

    def __init__(self, vocabulary: LLTokenizer | None) -> None:
        self._vocabulary = vocabulary
        # Threads of its own, so that slow grammars cannot hold up tokenizing.
        self._threads = ThreadPoolExecutor(2, "grammar-check")
        self._valid_digests: set[bytes] = set()

    async def check(self, grammar: str) -> None:
        if (vocabulary := self._vocabulary) is None:
            raise InvalidRequest("Structured output needs a model with tokenizer.json and an EOS.")
        if (digest := xxhash.xxh3_128_digest(grammar.encode())) in self._valid_digests:
            return

        def first_error() -> str:
            matcher = compile_grammar(vocabulary, grammar)
            matcher.compute_bitmask()
            return matcher.get_error().replace("NoExtensionBias", "nothing can match it")

        if error := await asyncio.get_running_loop().run_in_executor(self._threads, first_error):
            # The library follows the cause with a listing of the grammar.
            cause = " ".join(error[:2000].partition("   1 | ")[0].split())[:300]
            cause = "oneOf cannot be enforced. Use anyOf." if "coerce_one_of" in cause else cause
            raise InvalidRequest(f"The reply's format cannot be used: {cause}")
        if len(self._valid_digests) == _CACHE_SIZE:
            self._valid_digests.clear()
        self._valid_digests.add(digest)
