"""Builds the grammar of a chat reply: free reasoning, and then tool calls or the answer.

Calls are constrained in the model's own format, so that it writes what it was trained on.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from router.inputs import grammars
from router.inputs.chat.conversation import Conversation, Tool
from router.inputs.chat.tool_schemas import listed_parameters, parameters_of, string_values
from router.inputs.grammars import Grammar, literal
from router.inputs.schema_refs import Schema, standalone
from router.reply_formats import (
    GEMMA_QUOTE,
    XML_KEY_START,
    XML_VALUE_END,
    ReplyFormat,
    ReplyStart,
)

_ANYTHING = "/(?s:.*)/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] |.')
_MAX_COPIED_CHARS = 1 << 17
_PLAIN_KEY = re.compile(r"[\w.-]+")


class AddedTokens(NamedTuple):
    """The tokens that llguidance matches only by their ids, and never by their text."""

    markup: Mapping[str, int]
    """Those that occur in the reply format."""
    text_ids: Sequence[int]
    """The others that a reply's text may contain, such as Gemma's `<table>`."""


class ReplyGrammar:
    """Collects the rules of one grammar. Each method returns an expression in Lark's syntax."""

    def __init__(self, format: ReplyFormat, tokens: AddedTokens) -> None:
        self._format = format
        self._tokens = tokens
        self._markup = re.compile(f"({'|'.join(map(re.escape, tokens.markup)) or '(?!)'})")
        self._rules: list[str] = []
        self._names: dict[str, str] = {}
        self._schemas: dict[str, str] = {}
        self._size_chars = 0

    def build(
        self, conversation: Conversation, start: ReplyStart, answer: Grammar | None
    ) -> Grammar:
        """`answer` is the format of the content, and None allows any text."""
        format, calls = self._format, self._format.calls
        is_forced, tools = conversation.tool_choice == "required", conversation.callable_tools
        in_content = start is ReplyStart.IN_CONTENT
        content_opener = "" if in_content else self._spell(format.content_opener)
        branches, not_first = [], []
        if format.reasoning and not in_content:
            not_first += ["\n"] + [format.reasoning.opener] * (start is ReplyStart.MAY_REASON)
        if tools:
            is_single = is_forced or not conversation.parallel_tool_calls
            listed = self._calls(tools, is_single, beside_json=bool(answer))
            if calls.opener_is_optional and not in_content:
                branches.append(listed)
                not_first += [head for tool in tools for head in self._heads(tool)]
            if is_forced or answer or format.content_opener:
                branches.append(f"{self._spell(calls.opener)} {listed}")
            else:
                branches.append(f"{self._text_through(calls.opener, not_first)} {listed}")
        if answer and not is_forced:
            self._rules.append(answer.text)
            self._schemas |= answer.schemas
            branches.append(f"{content_opener} answer")
        elif not is_forced:
            branches.append(f"{content_opener} {self._text(calls.opener, not_first)}")
        rule = f"start: {self._reasoning(start)} ({' | '.join(branches)})"
        return Grammar(grammars.from_rules(rule, *self._rules), self._schemas)

    def _reasoning(self, start: ReplyStart) -> str:
        reasoning = self._format.reasoning
        if not reasoning or start in (ReplyStart.AFTER_REASONING, ReplyStart.IN_CONTENT):
            return ""
        gap = self._spell(self._format.after_reasoning) or r"/\n{1,2}/?"
        rest = f"{self._text_through(reasoning.closer)} {gap}"
        is_open = start is ReplyStart.IN_REASONING
        return rest if is_open else f"({self._spell(reasoning.opener)} {rest})?"

    def _calls(self, tools: list[Tool], is_single: bool, beside_json: bool) -> str:
        """One or more calls, after their opener."""
        calls, branches = self._format.calls, []
        for tool in tools:
            heads = list(map(self._spell, self._heads(tool)))
            if calls.opener_is_optional and beside_json:
                # The lexer never backtracks, so a head must be cut up as an answer's JSON is.
                lexemes = (_JSON_LEXEME.findall(each) for each in self._heads(tool))
                heads = [" ".join(map(literal, each)) for each in lexemes]
            branches.append(f"({' | '.join(heads)}) {self._arguments(tool)}")
        call = self._rule(f"({' | '.join(branches)}) {self._spell(calls.closer)}")
        more = (
            "" if is_single or not calls.separator else f"({self._spell(calls.separator)} {call})*"
        )
        return self._rule(
            f"{self._spell(calls.list_start)} {call} {more} {self._spell(calls.list_end)}"
        )

    def _heads(self, tool: Tool) -> list[str]:
        calls = self._format.calls
        return [start + tool.name + calls.after_name for start in calls.before_name]

    def _arguments(self, tool: Tool) -> str:
        schema = grammars.enforced(parameters_of(tool), tool.strict)
        self._schemas[f"The parameters of {tool.name}"] = json.dumps(schema)
        syntax = self._format.calls.arguments
        if syntax == "json" or (parameters := _keyed_parameters(schema)) is None:
            return self._json(schema)  # The parser takes a JSON object in every syntax.
        required = set(schema.get("required", ()))
        # Gemma's template sorts the keys, so that is the order in which the model writes them.
        keys = sorted(parameters, key=str.lower) if syntax == "gemma" else list(parameters)
        write = self._gemma_member if syntax == "gemma" else self._xml_member
        members = [(write(key, parameters[key], schema), key in required) for key in keys]
        if syntax == "xml":
            return " ".join(each if is_required else f"({each})?" for each, is_required in members)
        # From the last member to the first: a rule for at least one of the members from there on.
        rest, needs_rest = "", False
        for member, is_required in reversed(members):
            following = f' ("," {rest}){"" if needs_rest else "?"}' if rest else ""
            skipping = f" | {rest}" if rest and not is_required else ""
            rest, needs_rest = self._rule(member + following + skipping), needs_rest or is_required
        return f'"{{" {rest}{"?" if rest and not needs_rest else ""} "}}"'

    def _xml_member(self, key: str, schema: Any, root: Schema) -> str:
        start, end = literal(f"{XML_KEY_START}{key}>\n"), self._spell(f"\n{XML_VALUE_END}")
        values = string_values(schema, root)
        if not values or values.is_constrained:
            value = f"{self._json(standalone(schema, root))} {end}"
        elif values.choices is None:
            value = self._text_through(XML_VALUE_END)
        else:
            value = f"{self._choice([*values.choices, *['null'] * values.is_nullable])} {end}"
        return self._rule(f'{start} {value} "\\n"')

    def _gemma_member(self, key: str, schema: Any, root: Schema) -> str:
        start, quote = literal(f"{key}:"), self._spell(GEMMA_QUOTE)
        values = string_values(schema, root)
        if not values or values.is_constrained:
            return f"{start} {self._json(standalone(schema, root))}"
        if values.choices is None:
            text = self._text_through(GEMMA_QUOTE)
        else:
            text = f"{self._choice(values.choices)} {quote}"
        null = ' | "null"' * values.is_nullable
        return f"{start} ({quote} {text}{null})"

    def _json(self, schema: Schema) -> str:
        return self._rule(grammars.json_rule(schema))

    def _choice(self, texts: Iterable[str]) -> str:
        return self._rule(" | ".join(map(literal, texts)), "TEXT")

    def _text(self, marker: str, not_first: Sequence[str] = ()) -> str:
        """Any text without the marker. It may not begin with any of `not_first`."""
        first, later = self._plain_text(marker, not_first), self._plain_text(marker)
        token = self._token_in_text(marker)
        return self._rule(f"{first}? ({token} {later}?)*" if token else f"{first}?")

    def _text_through(self, marker: str, not_first: Sequence[str] = ()) -> str:
        """Any text, up to and including the first marker."""
        if self._markup.match(marker):
            return f"{self._text(marker, not_first)} {self._spell(marker)}"
        # Ordinary tokens spell this marker, so a lazy lexeme must end as soon as it is complete.
        first, later = (
            self._rule(f"{self._plain_text(marker, each)}? {literal(marker)}", "lazy")
            for each in (not_first, ())
        )
        if not (token := self._token_in_text(marker)):
            return first
        return f"({first} | {self._text(marker, not_first)} {token} {later})"

    def _plain_text(self, marker: str, not_first: Sequence[str] = ()) -> str:
        """A lexeme of text. The parser reads text, so this excludes a spelled-out marker too."""
        rule = f"/(?s:.+)/ & ~({_ANYTHING} {literal(marker)} {_ANYTHING})"
        if not_first:
            rule += f" & ~(({' | '.join(map(literal, not_first))}) {_ANYTHING})"
        return self._rule(rule, "TEXT")

    def _token_in_text(self, marker: str) -> str:
        """Any added token but the marker's own, and those that only structure a reply."""
        ranges: list[list[int]] = []
        calls = self._format.calls
        # A model may draft a call in its reasoning.
        is_in_call = marker in (calls.opener, GEMMA_QUOTE, XML_VALUE_END)
        drafts = [] if is_in_call else self._markup.findall("".join(self._format.call_markup))
        draft_ids = {self._tokens.markup[each] for each in drafts if each not in marker}
        for token_id in sorted({*self._tokens.text_ids, *draft_ids}):
            if ranges and ranges[-1][1] == token_id - 1:
                ranges[-1][1] = token_id
            else:
                ranges.append([token_id, token_id])
        listed = ",".join(f"{first}-{last}" for first, last in ranges)
        return self._rule(f"<[{listed}]>") if listed else ""

    def _spell(self, markup: str) -> str:
        pieces, token_ids = filter(None, self._markup.split(markup)), self._tokens.markup
        return " ".join(f"<[{token_ids[p]}]>" if p in token_ids else literal(p) for p in pieces)

    def _rule(self, expression: str, kind: str = "rule") -> str:
        """Name an expression. `kind` is "rule", "lazy", or "TEXT" for a lexeme."""
        if expression not in self._names:
            name = self._names[expression] = f"{kind}_{len(self._names)}"
            self._rules.append(f"{name}{'[lazy]' * (kind == 'lazy')}: {expression}")
            self._size_chars += len(expression)
            grammars.check_size(self._size_chars)
        return self._names[expression]


def _keyed_parameters(schema: Schema) -> dict[str, Any] | None:
    """The parameters, if a grammar can constrain them one at a time, and otherwise None."""
    parameters = listed_parameters(schema)
    is_plain = parameters is not None and all(
        _PLAIN_KEY.fullmatch(key) and isinstance(value, dict) for key, value in parameters.items()
    )
    text = json.dumps(schema)
    has_other_refs = re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', text)
    # Each parameter with a `$ref` gets its own copy of the definitions.
    is_small = text.count('"$ref"') * len(text) <= _MAX_COPIED_CHARS
    return parameters if is_plain and is_small and not has_other_refs else None
