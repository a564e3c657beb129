"""Works out how a chat reply is constrained and parsed."""

from collections.abc import Mapping
from typing import NamedTuple

from llguidance import LLTokenizer
from tokenizers import AddedToken

from router.inputs.chat.conversation import Conversation, Tool
from router.inputs.chat.reply_grammar import AddedTokens, ReplyGrammar
from router.inputs.chat.tool_schemas import string_values
from router.inputs.grammars import Grammar
from router.reply_formats import ReplyFormat, ReplySpec, ReplyStart


class ReplyPlan(NamedTuple):
    grammar: Grammar | None
    spec: ReplySpec | None
    """None if the whole reply is content, which then needs no parser."""
    markup_ids: frozenset[int]
    """The added tokens that the parser must see."""


class ReplyPlanner:
    def __init__(
        self,
        format: ReplyFormat,
        added_tokens: Mapping[int, AddedToken],
        vocabulary: LLTokenizer | None,
    ) -> None:
        def tokens_in(markup: list[str]) -> dict[str, int]:
            pairs = ((token.content, token_id) for token_id, token in added_tokens.items())
            return {text: id_ for text, id_ in pairs if any(text in each for each in markup)}

        def is_matched_by_id(token_id: int) -> bool:
            known = vocabulary and token_id < vocabulary.vocab_size
            return bool(vocabulary and known and vocabulary.is_special_token(token_id))

        self._format = format
        markup = tokens_in(format.reasoning_markup + format.call_markup)
        self._markup_ids = frozenset(markup.values())
        self._reasoning_ids = frozenset(tokens_in(format.reasoning_markup).values())
        self.end_ids = [i for i, each in added_tokens.items() if each.content in format.end_tokens]
        visible_ids = {token_id for token_id, each in added_tokens.items() if not each.special}
        self._tokens = AddedTokens(
            {text: token_id for text, token_id in markup.items() if is_matched_by_id(token_id)},
            list(filter(is_matched_by_id, visible_ids - self._markup_ids - set(self.end_ids))),
        )

    def plan(
        self, conversation: Conversation, start: ReplyStart, answer: Grammar | None
    ) -> ReplyPlan:
        """`answer` is the structured output that the caller asked for, as the rule `answer`."""
        format, tools = self._format, conversation.callable_tools
        grammar = None
        if (
            answer
            or conversation.tool_choice == "required"
            or len(tools) < len(conversation.shown_tools)
            or any(each.strict for each in tools)
        ):
            grammar = ReplyGrammar(format, self._tokens).build(conversation, start, answer)
        if not (tools or format.reasoning or format.skipped):
            return ReplyPlan(grammar, None, frozenset())
        spec = ReplySpec(
            format,
            start,
            {each.name: self._unquoted_strings(each, bool(grammar)) for each in tools},
            None if conversation.parallel_tool_calls else 1,
            has_grammar=bool(grammar),
            has_answer_format=bool(answer),
        )
        return ReplyPlan(grammar, spec, self._markup_ids if tools else self._reasoning_ids)

    def _unquoted_strings(self, tool: Tool, has_grammar: bool) -> dict[str, bool]:
        schema = tool.parameters or {}
        properties = schema.get("properties")
        if self._format.calls.arguments != "xml" or not isinstance(properties, dict):
            return {}
        return {
            name: values.is_nullable
            for name, each in properties.items()
            if (values := string_values(each, schema))
            and not (has_grammar and values.is_constrained)
        }
