"""A chat request in the form that every API is converted to."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from phasesplit.core.errors import InvalidRequest
from router.limits import MAX_MESSAGES

TOOL_NAME_PATTERN = r"^[\w.:/-]{1,128}$"
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Content = str | list[str | bytes]
"""Text or, if there are images, a list of texts and image files."""
Message = dict[str, Any]
"""A message as chat templates take it. Its `content` is a `Content`."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_arguments: dict[str, Any] = field(default_factory=dict)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None
    """The names of the tools that may be called. The model is shown the others too."""
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    """None means true, unless the final message is continued."""
    continue_final_message: bool = False

    @property
    def image_files(self) -> list[bytes]:
        contents = (each["content"] for each in self.messages if isinstance(each["content"], list))
        return [part for content in contents for part in content if isinstance(part, bytes)]

    @property
    def shown_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = None if self.allowed_tools is None else set(self.allowed_tools)
        return [each for each in self.shown_tools if allowed is None or each.name in allowed]

    def check(self) -> None:
        check_message_count(len(self.messages))
        for message in self.messages:
            if not message["role"]:
                raise InvalidRequest('Every message needs a role, such as "user".')
            if "tool_calls" in message and message["role"] != "assistant":
                raise InvalidRequest("Only an assistant's message may have tool_calls.")
        unknown = set(self.allowed_tools or ()) - {each.name for each in self.tools}
        if unknown or (self.tool_choice == "required" and not self.callable_tools):
            which = repr(min(unknown)[:200]) if unknown else "a function"
            raise InvalidRequest(f"tool_choice asks for {which} that is not in tools.")
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            raise InvalidRequest(
                f"reasoning_effort is {str(self.reasoning_effort)[:100]!r}. "
                f"It must be one of {', '.join(REASONING_EFFORTS)}."
            )
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest("continue_final_message needs add_generation_prompt to be false.")


def message_of(
    role: str,
    content: Content,
    *,
    reasoning: str | None = None,
    tool_calls: list[Message] | None = None,
    tool_call_id: str | None = None,
    name: str | None = None,
) -> Message:
    """Templates test whether a key is present, so the empty ones are left out."""
    role = {"developer": "system", "function": "tool"}.get(role, role)
    if isinstance(content, list):
        texts = [part for part in content if isinstance(part, str)]
        if len(texts) == len(content):
            content = "\n".join(texts)
        elif role not in ("user", "tool"):
            raise InvalidRequest(
                f"Only a user's message, or a tool's, may have images, and not {role[:100]!r}."
            )
    optional = {
        "reasoning_content": reasoning,
        "tool_calls": tool_calls,
        "tool_call_id": tool_call_id,
        "name": name,
    }
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


def call_of(call_id: str | None, name: str, arguments: str | dict[str, Any]) -> Message:
    """Chat templates take the arguments as an object. Any others stay as their text."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            parsed = from_json(arguments or "{}")
            arguments = parsed if isinstance(parsed, dict) else arguments
    function = {"name": name, "arguments": arguments}
    return {"id": call_id or "", "type": "function", "function": function}


def check_message_count(count: int) -> None:
    if not 1 <= count <= MAX_MESSAGES:
        raise InvalidRequest(f"There are {count} messages. Send 1 to {MAX_MESSAGES}.")
