"""The request bodies of OpenAI's API, with vLLM's common extensions.

These check only types. Ranges are checked in `inputs/validation.py`, for HTTP and gRPC alike.
"""

import reprlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError
from pydantic_core import from_json, to_json

from phasesplit.core.errors import InvalidRequest, TooLarge
from router import limits
from router.inputs.chat.conversation import TOOL_NAME_PATTERN

Item = TypeVar("Item")
Parsed = TypeVar("Parsed", bound="BaseBody")
Many = Annotated[list[Item], Field(fail_fast=True)]
Json = dict[str, Any]

# Accepted with any value, as they are hints or change no reply.
_IGNORED = frozenset(
    "user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention "  # noqa: SIM905
    "prompt_cache_options prediction request_id cache_prompt verbosity".split()
)
# Accepted only with the value that describes this server's behaviour.
_FIXED = {
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "spaces_between_special_tokens": True,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "background": False,
    "truncation": "disabled",
    "top_logprobs": 0,
}


class _NoExtraFields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(BaseModel):
    """`detail` is only a hint, and is ignored."""

    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    """Clients send back whole replies, so fields that no template reads are let through."""

    role: str
    content: Many[ContentPart] | str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """vLLM's newer name for `reasoning_content`."""
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None


class Function(BaseModel):
    name: str = Field(pattern=TOOL_NAME_PATTERN)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Many[Tool]


class AllowedToolChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class SchemaFormat(BaseModel):
    body: Json = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(_NoExtraFields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None


class StructuredOutputs(_NoExtraFields):
    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Many[str] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class BaseBody(_NoExtraFields):
    model: str | None = None


class TemplateFields(BaseBody):
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class SamplingFields(_NoExtraFields):
    """The fields that are copied to `RequestOptions` under the same name."""

    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Many[str] | str | None = None
    stop_token_ids: Many[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    cache_salt: str | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    priority: int | None = None


class GenerateBody(BaseBody, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Completion(GenerateBody):
    prompt: Many[StrictInt] | Many[str] | Many[Many[StrictInt]] | str
    echo: bool = False
    logprobs: Annotated[
        int | None, BeforeValidator(lambda value: None if value is False else value)
    ] = None
    add_special_tokens: bool = True


class Chat(GenerateBody, TemplateFields):
    messages: Many[Message]
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: Many[Tool] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[Tool | AllowedToolChoice, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


class Tokenize(TemplateFields):
    prompt: str | None = None
    messages: Many[Message] | None = None
    tools: Many[Tool] = []
    reasoning_effort: str | None = None
    add_special_tokens: bool = True


class Detokenize(BaseBody):
    tokens: Many[StrictInt]


def parse_body(shape: type[Parsed], data: bytearray) -> Parsed:
    # Parsing takes time and memory in proportion to the number of values.
    if (marks := sum(map(data.count, (b",", b"[", b"{")))) > (limit := limits.MAX_BODY_VALUES):
        raise TooLarge(f"The body has {marks} commas and brackets. The limit is {limit}.")
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it nests past the limit of 200")
        raise InvalidRequest(f"The body is not valid JSON: {cause}.") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("The body must be a JSON object.")
    known, given = shape.model_fields, {}
    for name, value in fields.items():
        if name in known and value is not None:
            given[name] = value
        elif value is not None and name not in _IGNORED and value != _FIXED.get(name):
            advice = f"It can only be {_FIXED[name]!r}" if name in _FIXED else "Leave it out"
            raise InvalidRequest(f"{name[:100]}={reprlib.repr(value)} is not supported. {advice}.")
    _check_counts(given)
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        raise InvalidRequest(_first_problem(error)) from None


def _check_counts(fields: Json) -> None:
    """Check the lengths of the raw lists, before building a model for each of their items."""

    def items(container: object, name: str) -> list[Any] | Json:
        value = container.get(name) if isinstance(container, dict) else None
        return value if isinstance(value, list | dict) else []

    for name, limit in (
        ("messages", limits.MAX_MESSAGES),
        ("input", limits.MAX_MESSAGES),
        ("tools", limits.MAX_TOOLS),
        ("logit_bias", limits.MAX_LOGIT_BIASES),
        ("stop", limits.MAX_STOP_STRINGS),
        ("stop_token_ids", limits.MAX_STOP_TOKEN_IDS),
    ):
        limits.check_count(f"items in {name}", len(items(fields, name)), limit)
    choice = items(fields, "tool_choice")
    allowed = items(items(choice, "allowed_tools") or choice, "tools")
    limits.check_count("allowed tools", len(allowed), limits.MAX_TOOLS)
    messages = [*items(fields, "messages"), *items(fields, "input")]
    lists = ("content", "tool_calls", "output", "summary")
    parts = sum(len(items(each, name)) for each in messages for name in lists)
    limits.check_count("parts", parts, limits.MAX_PARTS)
    characters = len(to_json(items(fields, "chat_template_kwargs")).decode())
    name = "characters in chat_template_kwargs"
    limits.check_count(name, characters, limits.MAX_TEMPLATE_ARGUMENT_CHARS)


def _first_problem(error: ValidationError) -> str:
    # Of a union's branches, the one that got furthest says the most.
    problem = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
    steps = (str(step)[:100] for step in problem["loc"])
    where = ".".join(step for step in steps if "[" not in step and step != "str")
    if problem["type"] == "missing":
        return f"{where} is missing."
    return f"{where} is {reprlib.repr(problem['input'])}. {problem['msg']}."
