"""Resolves a JSON schema's `$ref`s within that schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urljoin

from phasesplit.core.errors import InvalidRequest
from router.limits import MAX_SCHEMA_DEPTH, MAX_SCHEMA_URI_CHARS

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")

# The base of a schema without an `$id`. `urljoin` needs a scheme that it knows.
_ROOT_URI = "file:///"


class References:
    """An index of a schema's `$id`s and anchors. Building it also checks the JSON's nesting."""

    def __init__(self, root: Schema) -> None:
        self._by_uri: dict[tuple[str, str], Any] = {(_ROOT_URI, ""): root}
        """Resources and anchors, by base URI and anchor name."""
        self._base_uris: dict[int, str] = {}
        """The base URI of each object that has a `$ref`, by the object's `id()`."""
        id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        level: list[tuple[Any, str]] = [(root, _ROOT_URI)]
        for _ in range(MAX_SCHEMA_DEPTH):
            deeper: list[tuple[Any, str]] = []
            for node, base_uri in level:
                if isinstance(node, dict):
                    base_uri, node = self._index(node, base_uri, id_keyword), node.values()
                deeper += [(each, base_uri) for each in node if isinstance(each, dict | list)]
            level = deeper
        if level:
            raise InvalidRequest(
                f"The schema is nested deeper than the limit of {MAX_SCHEMA_DEPTH}."
            )

    def target_of(self, node: Schema) -> Any:
        """What the node's `$ref` points to. None if there is nothing, which llguidance reports."""
        if (base_uri := self._base_uris.get(id(node))) is None:
            return None
        uri, fragment = _resolve(base_uri, node["$ref"])
        if not fragment.startswith("/"):
            return self._by_uri.get((uri, fragment))
        target = self._by_uri.get((uri, ""))
        for step in fragment.split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and step.isdecimal() and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target

    def _index(self, node: Schema, base_uri: str, id_keyword: str) -> str:
        """Record the node's names, and return the base URI inside it."""
        if isinstance(name := node.get(id_keyword), str):
            base_uri, anchor = _resolve(base_uri, name)  # Up to draft 7, "#name" is an anchor.
            self._by_uri.setdefault((base_uri, anchor), node)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := node.get(keyword), str):
                self._by_uri.setdefault((base_uri, name), node)
        if isinstance(node.get("$ref"), str):
            self._base_uris[id(node)] = base_uri
        return base_uri


def definition_of(node: Schema, root: Schema) -> Any:
    """The target of a `$ref` of the usual form, `#/$defs/Name`. None for any other."""
    match str(node.get("$ref")).split("/"):
        case ["#", section, name] if section in DEFINITIONS and isinstance(root.get(section), dict):
            return root[section].get(name)
    return None


def standalone(node: Schema, root: Schema) -> Schema:
    """A subschema with what it needs of its root: the options, and any definitions it may use."""
    names = ("x-guidance", *(DEFINITIONS if "'$ref'" in repr(node) else ()))
    return node | {name: root[name] for name in names if name in root}


def _resolve(base_uri: str, reference: str) -> tuple[str, str]:
    """Return the absolute URI and the decoded fragment."""
    path, _, fragment = reference.partition("#")
    if (length := len(reference) + (len(base_uri) if path else 0)) > MAX_SCHEMA_URI_CHARS:
        raise InvalidRequest(
            f"A $ref or $id has {length} characters. The limit is {MAX_SCHEMA_URI_CHARS}."
        )
    try:
        return urljoin(base_uri, path) if path else base_uri, unquote(fragment)
    except ValueError:
        raise InvalidRequest(f"{reference[:100]!r} is not a valid $ref or $id.") from None
