"""Reads a tool's JSON schema, for the syntaxes that write strings without JSON's quotes."""

from typing import Any, NamedTuple

from phasesplit.core.errors import InvalidRequest
from router.inputs.chat.conversation import Tool
from router.inputs.schema_refs import DEFINITIONS, Schema, definition_of

_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "$schema", "x-guidance", *DEFINITIONS)
)
_MAX_BRANCHES, _MAX_CHOICES = 64, 256
"""Many parameters may refer to one large definition, so the work for each is bounded."""


class StringValues(NamedTuple):
    """The values of a parameter that takes only strings, or strings and null."""

    choices: list[str] | None
    """None if it is not an enum."""
    is_nullable: bool
    is_constrained: bool
    """It has a pattern, a format or a length, which a grammar can enforce only on JSON."""


def parameters_of(tool: Tool) -> Schema:
    """The tool's schema. If it lists its parameters, a call may have no others."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequest(f"The parameters of {tool.name} must have the type object.")
    return {"additionalProperties": False} | schema if _is_a_list(schema) else schema


def listed_parameters(schema: Schema) -> dict[str, Any] | None:
    """The schema of each parameter, if the whole schema says no more than which are required."""
    is_closed = schema.get("additionalProperties", False) is False
    return schema["properties"] if _is_a_list(schema) and is_closed else None


def string_values(schema: Any, root: Schema) -> StringValues | None:
    choices: list[Any] = []
    is_open = is_constrained = False
    branches = [schema]
    for branch in branches:  # It grows, as unions and references are followed.
        if not isinstance(branch, dict) or len(branches) > _MAX_BRANCHES:
            return None
        keywords, kind = branch.keys() - _ANNOTATIONS, branch.get("type")
        is_constrained |= not (
            keywords <= {"type", "enum", "const"} or keywords in ({"$ref"}, {"anyOf"})
        )
        if "const" in branch or isinstance(branch.get("enum"), list):
            choices += (
                [branch["const"]] if "const" in branch else branch["enum"][: _MAX_CHOICES + 1]
            )
            if len(choices) > _MAX_CHOICES:
                is_open = is_constrained = True
                break
        elif kind in ("string", "null", ["string"], ["string", "null"], ["null", "string"]):
            is_open |= kind != "null"
            choices += [None] * ("null" in kind)
        elif "$ref" in branch:
            branches.append(definition_of(branch, root))
        elif isinstance(union := branch.get("anyOf") or branch.get("oneOf"), list):
            branches += union
        else:
            return None
    texts = [each for each in choices if isinstance(each, str)]
    if len(texts) + choices.count(None) < len(choices) or not (texts or is_open):
        return None
    return StringValues(None if is_open else texts, None in choices, is_constrained)


def _is_a_list(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() - _ANNOTATIONS <= {"type", "properties", "required", "additionalProperties"}
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
