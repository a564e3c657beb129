"""Deals with schema keywords that llguidance cannot enforce: drops them, or finds their field."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from router.inputs.schema_refs import DEFINITIONS, Schema, definition_of, standalone

_BY_NAME = ("properties", "patternProperties", *DEFINITIONS)
_BY_POSITION = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAX_BOUND = 10**18
_MAX_STEP_DIGITS = 2**32 - 1
# An escape, a counted repetition, the start of a special group, or a bracket.
_REGEX_TOKEN = re.compile(
    r"\\(?:[pP]\{[\w=]*\}|u[dD][89a-fA-F]|.)|\{\d+(?:,\d*)?\}|\(\?(?:<?[=!]|>|P=)|\[\^?\]?|[\]{]",
    re.DOTALL,
)
# Backreferences, word boundaries, surrogates, and escapes that only JavaScript or Python has.
_UNSUPPORTED_ESCAPE = re.compile(r"\\(?:[0-9kbBZce<>]|u..)")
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
    if isinstance(step := copy.get("multipleOf"), int | float) and not _is_short(step):
        del copy["multipleOf"]
    for keyword in _BOUNDS:  # Schema generators often give the whole range of an int64 or a double.
        if isinstance(bound := copy.get(keyword), int | float) and abs(bound) > _MAX_BOUND:
            del copy[keyword]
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


def _is_short(step: float) -> bool:
    """Whether a `multipleOf` has few enough digits. llguidance finds them by scaling it by ten."""
    digits = abs(step)
    while digits <= _MAX_STEP_DIGITS and digits % 1:
        digits *= 10
    return digits <= _MAX_STEP_DIGITS and step == round(step, 6)


def _is_supported(pattern: object) -> bool:
    """Whether a pattern is free of the common syntax that Rust's regex crate refuses."""
    in_class = False
    for token in _REGEX_TOKEN.findall(pattern) if isinstance(pattern, str) else ():
        if token[0] == "\\":
            if _UNSUPPORTED_ESCAPE.match(token):
                return False
        elif token[0] == "[":
            if in_class or token[-1] == "]":  # Rust reads `[a[]` and `[^]` as unclosed.
                return False
            in_class = True
        elif token == "]":
            in_class = False
        elif not in_class and (token == "{" or token[0] == "("):
            return False
    return True
