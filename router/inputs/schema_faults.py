"""Deals with schema keywords that llguidance cannot enforce: drops them, or finds their field."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from router.inputs.schema_refs import DEFINITIONS, Schema, definition_of, standalone

_BY_NAME = ("properties", "patternProperties", *DEFINITIONS)
_BY_POSITION = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Lookaround, atomic groups, backreferences, word boundaries, and Python's \Z and {,n}. Any other
# escape is matched too, to skip the character after the backslash.
_NOT_IN_RUST_REGEX = re.compile(r"(\(\?(?:<?[=!]|>|P=)|\\[1-9kbBZ]|\{,)|\\.", re.DOTALL)
_MAX_TRIALS = 300


def relaxed(schema: Any) -> Any:
    """A copy without the keywords that llguidance refuses even in its lenient mode."""
    if isinstance(schema, list):
        return list(map(relaxed, schema))
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    if not _is_supported(copy.get("pattern", "")):
        del copy["pattern"]
    if isinstance(step := copy.get("multipleOf"), float) and step != round(step, 6):
        del copy["multipleOf"]
    patterns = copy.get("patternProperties")
    # Several patterns must be provably disjoint.
    if isinstance(patterns, dict) and (len(patterns) > 1 or not all(map(_is_supported, patterns))):
        del copy["patternProperties"]
        copy.pop("additionalProperties", None)
    for keyword, value in copy.items():
        if keyword in _BY_POSITION:
            copy[keyword] = relaxed(value)
        elif keyword in _BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: relaxed(each) for name, each in value.items()}
    return copy


def faulty_field(root: Schema, compiles: Callable[[Schema], bool]) -> str:
    """The dotted path of the innermost property that does not compile, or "" for the root."""
    # A definition is emptied once it is entered, or a recursive use of it would fail too.
    context = {name: dict(root[name]) for name in DEFINITIONS if isinstance(root.get(name), dict)}
    context["x-guidance"] = root.get("x-guidance", {})
    node, path, trials = root, list[str](), 0
    while True:
        if isinstance(target := definition_of(node, context), dict):
            section, name = node["$ref"].split("/")[1:]
            context[section][name] = True
            if not compiles(standalone(target, context)):
                node = target
                continue
        for name, child in _children(node):
            if (trials := trials + 1) > _MAX_TRIALS:
                return ".".join(path)
            if not compiles(standalone(child, context)):
                node, path = child, path + [name] * bool(name)
                break
        else:
            return ".".join(path)


def _children(node: Schema) -> Iterator[tuple[str, Schema]]:
    properties = node.get("properties")
    named = list(properties.items()) if isinstance(properties, dict) else []
    for keyword in _BY_POSITION:
        value = node.get(keyword)
        named += [("", each) for each in (value if isinstance(value, list) else [value])]
    return ((name, each) for name, each in named if isinstance(each, dict))


def _is_supported(pattern: object) -> bool:
    return not isinstance(pattern, str) or not any(_NOT_IN_RUST_REGEX.findall(pattern))
