"""How each family of chat templates writes reasoning and tool calls in a reply.

The formats are data. The reply parser reads by them, and grammars and tool descriptions are written
from them. A format is recognized from the template's source, and not from the architecture, because
a fine-tune may put any template on any model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

XML_KEY_START, XML_VALUE_END = "<parameter=", "</parameter>"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    only_at_start: bool = False
    """Later in a reply, the opener is ordinary text."""


@dataclass(frozen=True)
class CallFormat:
    """The fields are the texts around a call's name and arguments, in the order they are written.

    They are what the model was trained on, so grammars follow them. The parser also takes the usual
    variations, such as other whitespace or another order of keys.
    """

    opener: str
    list_start: str = ""
    before_name: tuple[str, ...] = ('{"name": "',)
    """Alternatives, with the usual one first."""
    after_name: str = '", "arguments": '
    closer: str = "}"
    separator: str | None = None
    """Between two calls. None if a reply can make only one."""
    list_end: str = ""

    arguments: Literal["json", "xml", "gemma"] = "json"
    name_end: str | None = None
    """The parser skips from the name to this. None if the whole call is one JSON object."""
    other_openers: tuple[str, ...] = ()
    leading_openers: tuple[str, ...] = ()
    """Openers that count only at the start of a reply."""
    opener_is_optional: bool = False

    def write(self, calls: list[tuple[str, str]]) -> str:
        """The text of some calls, each given as a name and its arguments in JSON."""
        opener = "" if self.opener_is_optional else self.opener
        texts = (
            f"{self.before_name[0]}{name}{self.after_name}{arguments}{self.closer}"
            for name, arguments in calls
        )
        return opener + self.list_start + (self.separator or opener).join(texts) + self.list_end


@dataclass(frozen=True)
class ReplyFormat:
    name: str
    signature: tuple[str, ...]
    """A template has this format if its source contains all of these."""
    calls: CallFormat
    reasoning: ReasoningFormat | None = None
    after_reasoning: str = ""
    content_opener: str = ""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Markup that is left out of the content: from each key to its value, which may be empty."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a reply, even if the model's config does not list them."""
    efforts: Mapping[str, str] = field(default_factory=dict)
    """Replacements for the values of `reasoning_effort` that the model does not know."""

    @property
    def reasoning_markup(self) -> list[str]:
        """The texts that the parser looks for in any reply."""
        markers = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        return [*markers, *self.skipped, *self.skipped.values(), self.content_opener]

    @property
    def call_markup(self) -> list[str]:
        """The texts that the parser looks for if there are tools."""
        calls = self.calls
        quote = GEMMA_QUOTE if calls.arguments == "gemma" else ""
        return [calls.opener, *calls.other_openers, calls.after_name, calls.closer, quote]


THINK_TAGS = ReasoningFormat("<think>", "</think>", only_at_start=True)
_MISTRAL_THINKING = ReasoningFormat("[THINK]", "[/THINK]")

HERMES = ReplyFormat(
    "Hermes",
    ("<tool_call>",),
    CallFormat(
        "<tool_call>",
        before_name=('\n{"name": "',),
        closer="}\n</tool_call>",
        separator="\n<tool_call>",
    ),
)
LLAMA = ReplyFormat(
    "Llama 3",
    ("<|start_header_id|>", "ipython"),
    CallFormat(
        "<|python_tag|>",
        before_name=('{"name": "', '{"type": "function", "name": "'),
        after_name='", "parameters": ',
        separator="; ",
        opener_is_optional=True,
    ),
    end_tokens=("<|eom_id|>",),
)
FORMATS = (
    ReplyFormat(
        "Harmony",
        ("<|channel|>", "<|message|>"),
        CallFormat(
            "<|channel|>commentary to=functions.",
            before_name=("",),
            after_name=" <|constrain|>json<|message|>",
            closer="",
            name_end="<|message|>",
            other_openers=("<|start|>assistant to=functions.", "<|channel|>analysis to=functions."),
            leading_openers=("to=functions.",),
        ),
        ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>"),
        after_reasoning="<|start|>assistant",
        content_opener="<|channel|>final<|message|>",
        skipped={"<|start|>assistant": "", "<|channel|>": "<|message|>", "<|end|>": ""},
        end_tokens=("<|call|>", "<|return|>"),
        efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
    ReplyFormat(
        "Gemma 4",
        ("<|tool_call>",),
        CallFormat(
            "<|tool_call>",
            before_name=("call:",),
            after_name="",
            closer="<tool_call|>",
            separator="<|tool_call>",
            arguments="gemma",
            name_end="",
        ),
        ReasoningFormat("<|channel>thought", "<channel|>"),
        end_tokens=("<|tool_response>", "<turn|>"),
    ),
    ReplyFormat(
        "Granite 3",
        ("<|tool_call|>", "<|start_of_role|>"),
        CallFormat("<|tool_call|>", list_start="[", separator=", ", list_end="]"),
        skipped={"<response>": "", "</response>": ""},
    ),
    ReplyFormat(
        "Mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        CallFormat(
            "[TOOL_CALLS]",
            before_name=("",),
            after_name="[ARGS]",
            closer="",
            separator="[TOOL_CALLS]",
            name_end="[ARGS]",
        ),
    ),
    ReplyFormat(
        "Mistral JSON",
        ("[TOOL_CALLS]",),
        CallFormat("[TOOL_CALLS]", list_start="[", separator=", ", list_end="]"),
    ),
    ReplyFormat(
        "Qwen XML",
        ("<function=", XML_KEY_START),
        CallFormat(
            "<tool_call>",
            before_name=("\n<function=",),
            after_name=">\n",
            closer="</function>\n</tool_call>",
            separator="\n<tool_call>",
            arguments="xml",
            name_end=">",
        ),
    ),
    HERMES,
    LLAMA,
)


def format_of(template: str) -> ReplyFormat:
    """The first format that matches. A template with no tool calls of its own is given Hermes."""
    matches = (each for each in FORMATS if all(text in template for text in each.signature))
    found = next(matches, HERMES)
    reasoning = (each for each in (THINK_TAGS, _MISTRAL_THINKING) if each.closer in template)
    return replace(found, reasoning=found.reasoning or next(reasoning, None))


class ReplyStart(Enum):
    """Where the prompt leaves the model."""

    MAY_REASON = auto()
    IN_REASONING = auto()
    """The template has written the opener of the reasoning."""
    AFTER_REASONING = auto()
    """Thinking is turned off, or the model has none."""
    IN_CONTENT = auto()
    """The reply continues the last message."""


@dataclass(frozen=True)
class ReplySpec:
    """What the parser needs to know about one request."""

    format: ReplyFormat
    start: ReplyStart
    tools: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    """The tools that may be called. For XML, which does not quote strings, each maps its string
    parameters to whether they may be null."""
    max_calls: int | None = None
    has_grammar: bool = False
    """Calls are then read only in the form that the grammar constrains."""
    has_answer_format: bool = False
    """The content is structured output, so nothing in it is markup."""
