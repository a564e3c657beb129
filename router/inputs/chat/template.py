"""Renders a conversation with the model's chat template."""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from phasesplit.core.errors import InvalidRequest, StartupError
from router.inputs.chat.capabilities import probe
from router.inputs.chat.conversation import Content, Conversation, Message, Tool, message_of
from router.inputs.chat.normalization import normalize, with_system_text
from router.inputs.chat.tool_text import describe_tools
from router.reply_formats import ReplyStart, format_of


class Rendered(NamedTuple):
    text: str
    reply_start: ReplyStart


class ChatTemplate:
    def __init__(self, tokenizer: Any, needs_parts: bool) -> None:
        """`tokenizer` is transformers'. Some templates for images know content only as parts."""
        self._tokenizer = tokenizer
        self._needs_parts = needs_parts
        self.format = format_of(str(tokenizer.chat_template))
        # Callers may not set these template variables: transformers would take them as its own
        # arguments, and one of them replaces the template.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        # Probing also compiles the template, which each of the sandbox's children would otherwise.
        self._with_tools = self._without_tools = probe(self._apply, with_tools=True)
        if self._with_tools.tools:
            self._without_tools = probe(self._apply, with_tools=False)

    def check_syntax(self) -> None:
        try:
            self._tokenizer.apply_chat_template([message_of("user", ".")], tokenize=False)
        except TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
            raise StartupError(f"The chat template is not valid Jinja, at {problem}") from None
        except Exception:  # It may need variables that only a request sets.
            return

    def render(self, conversation: Conversation) -> Rendered:
        conversation.check()
        if reserved := sorted(self._reserved & conversation.template_arguments.keys()):
            raise InvalidRequest(f"chat_template_kwargs cannot set {reserved[0]}.")
        *earlier, final = conversation.messages
        is_blank = bool(earlier) and final == message_of("assistant", "")
        if conversation.continue_final_message and is_blank and not self._without_tools.any_order:
            # An empty message would be given filler text, and the model would continue that.
            conversation = replace(
                conversation,
                messages=earlier,
                add_generation_prompt=True,
                continue_final_message=False,
            )
        text = self._text(conversation)
        start, reasoning = self._reply_start(text, conversation), self.format.reasoning
        if (
            reasoning
            and start is ReplyStart.IN_REASONING
            and conversation.reasoning_effort == "none"
        ):
            # The template has no switch, as in DeepSeek R1, so the reasoning is left empty.
            return Rendered(f"{text}\n{reasoning.closer}\n\n", ReplyStart.AFTER_REASONING)
        return Rendered(text, start)

    def _text(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, conversation.shown_tools
        variables = self._variables(conversation)
        if tools and self._with_tools.tools:
            normalized = normalize(messages, self._with_tools, self.format)
            # Some templates need a description, and some fail on a schema that they cannot write
            # in their own notation. The tools are then given as text.
            for each in (tools, [replace(t, description=t.description or "") for t in tools]):
                with suppress(InvalidRequest):
                    return self._apply(normalized, each, **variables)
        if tools:
            messages = with_system_text(messages, describe_tools(tools, self.format.calls))
        return self._apply(normalize(messages, self._without_tools, self.format), [], **variables)

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        continues, adds = conversation.continue_final_message, conversation.add_generation_prompt
        variables: dict[str, Any] = {
            "add_generation_prompt": not continues if adds is None else adds,
            "continue_final_message": continues,
        }
        if effort := conversation.reasoning_effort:
            variables["reasoning_effort"] = self.format.efforts.get(effort, effort)
            variables["enable_thinking"] = variables["thinking"] = effort != "none"
        return variables | conversation.template_arguments

    def _apply(self, messages: list[Message], tools: list[Tool], **variables: Any) -> str:
        if self._needs_parts:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        # gpt-oss's template has its own name for the reasoning.
        messages = [
            each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each
            for each in messages
        ]
        described = [each.described() for each in tools] or None
        variables.setdefault("add_generation_prompt", True)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, described, tokenize=False, **variables
                )
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and its input can break it anyhow.
            raise InvalidRequest(f"The chat template refused: {str(error)[:300]}") from None

    def _reply_start(self, prompt: str, conversation: Conversation) -> ReplyStart:
        reasoning = self.format.reasoning
        if conversation.continue_final_message:
            final = str(conversation.messages[-1]["content"])
            is_open = reasoning and final.rfind(reasoning.opener) > final.rfind(reasoning.closer)
            return ReplyStart.IN_REASONING if is_open else ReplyStart.IN_CONTENT
        if not reasoning or (ending := prompt[-100:].rstrip()).endswith(reasoning.closer):
            return ReplyStart.AFTER_REASONING
        is_open = ending.endswith(reasoning.opener)
        return ReplyStart.IN_REASONING if is_open else ReplyStart.MAY_REASON


def _as_parts(content: Content) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in ([content] if isinstance(content, str) else content)
    ]
