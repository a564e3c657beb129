"""The request body of `POST /v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from phasesplit.core.errors import InvalidRequest
from router.api.http.schemas import Function, Json, Many, SamplingFields, TemplateFields

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


Parts = Many[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: str
    content: Parts | str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Many[TextPart] | None = None
    summary: Many[TextPart] | None = None


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = "{}"


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Parts | str | None = None


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(BaseModel):
    type: Literal["function"]
    name: str


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[NamedFunction]


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    body: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


def _typed_item(item: Any) -> Any:
    """A message may leave its type out."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind not in _ITEM_TYPES:
        raise InvalidRequest(
            f"An input item has the type {str(kind)[:100]!r}. This server stores no items and runs "
            f"no tools, so it takes only {', '.join(_ITEM_TYPES)}."
        )
    return item | {"type": kind}


def _function_only(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
        raise InvalidRequest(
            f"A tool has the type {str(kind)[:100]!r}. This server has no hosted or custom tools, "
            'so the type must be "function".'
        )
    return tool


Item = MessageItem | ReasoningItem | CallItem | ResultItem


class Body(TemplateFields, SamplingFields):
    """It also takes vLLM's sampling options, as chat completions do."""

    input: Many[Annotated[Item, Field(discriminator="type"), BeforeValidator(_typed_item)]] | str
    instructions: str | None = None
    tools: Many[Annotated[FunctionTool, BeforeValidator(_function_only)]] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedFunction | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = None
    stream: bool = False
    n: Literal[1] = 1
    metadata: dict[str, str] = {}
    include: Many[str] = []
    previous_response_id: Any = None
    conversation: Any = None
    # Accepted and ignored. `max_tool_calls` counts only hosted tools.
    stream_options: Json = {}
    max_tool_calls: int | None = None
