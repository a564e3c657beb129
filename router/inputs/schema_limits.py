"""Static bounds on JSON schemas and regexes, checked in linear time before llguidance sees them.

llguidance recurses along `$ref`s, and copies subschemas to intersect them, so a small schema can
overflow its stack or take exponential time. Its own limits miss both. Anything that is merely
invalid is left for llguidance to report.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from phasesplit.core.errors import InvalidRequest
from router.inputs.schema_refs import References, Schema
from router.limits import (
    MAX_EXPANDED_SCHEMA_CHARS,
    MAX_PATTERN_PROPERTIES,
    MAX_PROPERTIES,
    MAX_REGEX_OPERATORS,
    MAX_SCHEMA_MEMBERS,
    MAX_SCHEMA_REF_DEPTH,
    MAX_SUBSCHEMAS,
    check_count,
)

_UNIONS = ("anyOf", "oneOf")
# Keywords whose subschemas describe the items or the properties of a value.
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties")
_NESTED_BY_NAME = ("properties", "patternProperties")
_MAX_ENTRIES = {
    "properties": MAX_PROPERTIES,
    "required": MAX_PROPERTIES,
    "patternProperties": MAX_PATTERN_PROPERTIES,
    **dict.fromkeys((*_UNIONS, "allOf", "prefixItems", "items", "const"), MAX_SCHEMA_MEMBERS),
}
_CONSTRAINTS = frozenset(
    (
        *_NESTED,
        *_NESTED_BY_NAME,
        *("type", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
        *("pattern", "format", "minLength", "maxLength", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    )
)
_SUBSCHEMA_CHARS = 16
"""What a subschema counts for without its names and literals: about {"type": "null"}."""
_SATURATED = 1 << 40
"""Sizes stop growing here. They can double with each level, and big integers are slow."""
# Escapes are matched too, to skip the character after the backslash. "(?" is one operator.
_REGEX_OPERATOR = re.compile(r"\\.|(\(\??|[?*+{])", re.DOTALL)


class _Size(NamedTuple):
    """The size of a schema once it is written as one flat union."""

    alternatives: int = 1
    chars: int = _SUBSCHEMA_CHARS


class _Measure(NamedTuple):
    depth: int = 0
    shared: _Size = _Size()
    """With the `$ref`s at its top level left in place."""
    inlined: _Size = _Size()
    """With those replaced by their targets, as happens when it is intersected with another."""


_LEAF = _Measure()
"""Stands for a boolean schema, for an invalid one, and for the `$ref` that closes a cycle."""


def check_regex(regex: str) -> None:
    """A run of n optional parts takes n^2 time and memory in one mask: 30,000 take over 1 GB.

    That mask may lie anywhere in the reply, so a trial compilation does not reach it.
    """
    count = sum(map(bool, _REGEX_OPERATOR.findall(regex)))
    check_count("groups and quantifiers in one regex", count, MAX_REGEX_OPERATORS)


def check_schema(root: Schema) -> None:
    """Raise InvalidRequest if the part of the schema that is reachable from its root is too big."""
    references = References(root)
    measures: dict[int, _Measure] = {}
    targets: dict[int, Any] = {}
    """What each subschema's `$ref` points to. Both are keyed by the subschema's `id()`."""

    def enter(node: Schema) -> tuple[Schema, Iterator[Any]]:
        _check_members(node)
        for pattern in _patterns(node):
            check_regex(pattern)
        if len(measures) == MAX_SUBSCHEMAS:
            raise InvalidRequest(
                f"The schema has more subschemas than the limit of {MAX_SUBSCHEMAS}."
            )
        measures[id(node)] = _LEAF
        targets[id(node)] = target = references.target_of(node)
        branches = (each for keyword in (*_UNIONS, "allOf") for each in _listed(node, keyword))
        return node, iter([*_nested(node), *branches, target])

    # A depth-first search that measures each subschema once, after those that it leads to.
    path = [enter(root)]
    while path:
        node, children = path[-1]
        for child in children:
            if isinstance(child, dict) and id(child) not in measures:
                path.append(enter(child))
                break
        else:
            measures[id(node)] = _measure(node, targets[id(node)], measures)
            path.pop()

    if (depth := measures[id(root)].depth) > MAX_SCHEMA_REF_DEPTH:
        raise InvalidRequest(
            f"The schema is {depth} levels deep when its $refs are followed. "
            f"The limit is {MAX_SCHEMA_REF_DEPTH}."
        )
    definitions = {id(root), *(id(each) for each in targets.values() if isinstance(each, dict))}
    chars = sum(measures[each].shared.chars for each in definitions)
    if chars > MAX_EXPANDED_SCHEMA_CHARS:
        raise InvalidRequest(
            f"The schema expands to {chars} characters or more when its allOf, anyOf and $ref are "
            f"merged with the keywords beside them. The limit is {MAX_EXPANDED_SCHEMA_CHARS}."
        )


def _check_members(node: Schema) -> None:
    """Compiling an object or a oneOf takes time quadratic in its members."""
    for keyword, limit in _MAX_ENTRIES.items():
        if isinstance(members := node.get(keyword), dict | list):
            check_count(f"entries in one {keyword}", len(members), limit)


def _measure(node: Schema, target: Any, measures: dict[int, _Measure]) -> _Measure:
    """A subschema is the intersection of its own keywords, its unions, its allOf and its $ref."""

    def measured(children: Iterable[Any]) -> list[_Measure]:
        return [measures.get(id(child), _LEAF) for child in children]

    parts = measured(_listed(node, "allOf"))
    if not _CONSTRAINTS.isdisjoint(node):
        nested = measured(_nested(node))
        texts = (*_named(node, "properties"), *_listed(node, "required"), *_patterns(node))
        chars = _SUBSCHEMA_CHARS + _chars(texts) + sum(each.shared.chars for each in nested)
        size = _Size(1, min(chars, _SATURATED))
        parts.append(_Measure(max((each.depth for each in nested), default=0), size, size))
    for literals in ([node["const"]] if "const" in node else [], _listed(node, "enum")):
        if literals:
            size = _Size(len(literals), _chars(literals))
            parts.append(_Measure(0, size, size))
    for keyword in _UNIONS:
        if branches := measured(_listed(node, keyword)):
            depths, shared, inlined = zip(*branches, strict=True)
            parts.append(_Measure(max(depths), _union(shared), _union(inlined)))
    if target is not None:
        parts.append(measures.get(id(target), _LEAF)._replace(shared=_Size()))

    depth = 1 + max((part.depth for part in parts), default=0)
    if len(parts) <= 1:
        return (parts[0] if parts else _LEAF)._replace(depth=depth)
    merged = _intersection(part.inlined for part in parts)
    return _Measure(depth, merged, merged)


def _union(sizes: Iterable[_Size]) -> _Size:
    return _Size(*(min(sum(column), _SATURATED) for column in zip(*sizes, strict=True)))


def _intersection(sizes: Iterable[_Size]) -> _Size:
    """Each alternative of one side is merged with a copy of each alternative of the other."""
    alternatives, chars = 1, 0
    for size in sizes:
        chars = min(chars * size.alternatives + size.chars * alternatives, _SATURATED)
        alternatives = min(alternatives * size.alternatives, _SATURATED)
    return _Size(alternatives, chars)


def _nested(node: Schema) -> Iterator[Any]:
    for keyword in _NESTED_BY_NAME:
        yield from _named(node, keyword).values()
    for keyword in _NESTED:
        if keyword in node:
            yield from node[keyword] if isinstance(node[keyword], list) else [node[keyword]]


def _patterns(node: Schema) -> list[str]:
    own = [node["pattern"]] if isinstance(node.get("pattern"), str) else []
    return [*own, *_named(node, "patternProperties")]


def _listed(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []


def _named(node: Schema, keyword: str) -> Schema:
    return value if isinstance(value := node.get(keyword), dict) else {}


def _chars(values: Iterable[Any]) -> int:
    return sum(len(repr(value)) for value in values)
