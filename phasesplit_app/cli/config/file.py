"""Reads a `--config` file: flags at the top level, and a section for any command.

Only YAML's syntax tree is built. So `no` and `1.10` stay text, an alias is never expanded into a
copy, and every value has a line number.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from phasesplit_app.cli.config.flags import (
    EMPTY_ADVICE,
    PROTECTS,
    Catalog,
    Setting,
    key_of,
    shown,
    suggestion,
)
from phasesplit_app.files.lines import FileError

MAX_FILE_BYTES = 64 << 10
_MAX_DEPTH = 4
"""The file, a section, a list and its items."""
_NULL_TAG = "tag:yaml.org,2002:null"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
"""Escapes in quotes can make these, and no command line can hold them."""
_NO_BREAK_SPACE = re.compile(rb"^[ \w-]*:?\xc2\xa0", re.M)
"""Text that is pasted from a web page may have these. As indentation, YAML would ignore them."""
_SECRET_KEY = re.compile(r"(key|secret|token|password)s?$")


class _Entry(NamedTuple):
    key: str
    line: int
    node: yaml.Node


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            problem = f"it is nested deeper than the limit of {_MAX_DEPTH} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def read_file(
    path: Path, catalog: Catalog, command: str, is_server: bool
) -> tuple[dict[str, Setting], dict[str, Setting]]:
    """Return the command's settings by key: those of its own section, and those of the top level.

    All keys are checked, including those in other commands' sections.
    """
    root = _parse(path)
    if root is None or root.tag == _NULL_TAG:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise FileError(path, _line_of(root), "expected lines of `flag: value`, like `port: 9000`.")
    flags = catalog.by_command[command]
    # A server refuses `max-tokens`, which it would otherwise seem to obey.
    known = catalog.server_keys if is_server else set().union(*catalog.by_command.values())
    section, top_level = [], []
    for entry in _entries(path, root):
        is_command = entry.key in catalog.by_command
        if is_command and isinstance(entry.node, yaml.MappingNode):
            for inner in _entries(path, entry.node):
                if inner.key not in catalog.by_command[entry.key]:
                    raise _unknown_key(path, inner, catalog, entry.key)
                if entry.key == command:
                    section.append(inner)
        elif entry.key in known:
            top_level.append(entry)
        elif not is_command:
            raise _unknown_key(path, entry, catalog, command)
        elif entry.node.tag != _NULL_TAG:
            problem = f"{entry.key} is {_describe(entry.node)}. It must be a section of flags."
            raise FileError(path, entry.line, problem)

    def settings(entries: list[_Entry]) -> dict[str, Setting]:
        for each in entries:
            if each.key in flags and PROTECTS.search(each.key) and not _has_value(each.node):
                raise FileError(path, each.line, f"{each.key} is empty. {EMPTY_ADVICE}")
        used = (each for each in entries if each.key in flags and each.node.tag != _NULL_TAG)
        return {each.key: _setting(path, each) for each in used}

    return settings(section), settings(top_level)


def _has_value(node: yaml.Node) -> bool:
    return node.tag != _NULL_TAG and bool(node.value)


def _parse(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(path, None, f"{error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise FileError(path, None, f"it is larger than the limit of {MAX_FILE_BYTES} bytes.")
    if found := _NO_BREAK_SPACE.search(content):
        line = content.count(b"\n", 0, found.start()) + 1
        raise FileError(path, line, "it has a no-break space (U+00A0). Use a plain space.")
    try:
        root: yaml.Node | None = yaml.compose(content, _Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (
        yaml.YAMLError,
        ValueError,
        OverflowError,
    ):  # The last two: an escape like "\U7fffffff".
        raise FileError(path, None, "it is not plain text. Save it as UTF-8.") from None
    return root


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> FileError:
    # The context is where the broken item begins. The problem may be found lines later.
    is_open_item = error.context and "block" not in error.context
    mark = error.context_mark if is_open_item and error.context_mark else error.problem_mark
    assert mark
    lines = (mark.buffer or "").rstrip("\0").splitlines()
    text = lines[mark.line] if mark.line < len(lines) else ""
    is_secret = _SECRET_KEY.search(text.partition(":")[0].strip())
    line = "the line" if is_secret else shown(text)
    problem = ", ".join(filter(None, (error.context, error.problem)))[:200]
    advice = (
        "Use spaces, not tabs." if "\t" in text else "Check the indentation, colons and quotes."
    )
    return FileError(path, mark.line + 1, f"cannot read {line} as YAML: {problem}. {advice}")


def _entries(path: Path, mapping: yaml.MappingNode) -> Iterator[_Entry]:
    lines: dict[str, int] = {}
    for name, node in mapping.value:
        line = _line_of(name)
        if not isinstance(name, yaml.ScalarNode):
            raise FileError(path, line, f"a key must be a flag's name, not {_describe(name)}.")
        if (key := key_of(name.value)) in lines:
            raise FileError(path, line, f"{key} is already set on line {lines[key]}. Keep one.")
        if key == "config":
            raise FileError(path, line, "a config file cannot include another.")
        lines[key] = line
        yield _Entry(key, line, node)


def _setting(path: Path, entry: _Entry) -> Setting:
    def text_of(node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or _NOT_TEXT.search(node.value):
            problem = f"{entry.key} has {_describe(node)} where a flag's value should be."
            raise FileError(path, entry.line, problem)
        # On a command line, the shell would do this.
        return f"{Path.home()}{node.value[1:]}" if node.value.startswith("~/") else str(node.value)

    node = entry.node
    if isinstance(node, yaml.SequenceNode):
        # Aliases of one long text could otherwise add up to far more than the file.
        if sum(len(item.value) for item in node.value) > MAX_FILE_BYTES:
            problem = f"{entry.key} is longer than the limit of {MAX_FILE_BYTES} characters."
            raise FileError(path, entry.line, problem)
        value: str | list[str] = [text_of(item) for item in node.value]
    else:
        value = text_of(node)
    return Setting(value, f"{path}, line {entry.line}: {entry.key}", str(path), entry.key)


def _unknown_key(path: Path, entry: _Entry, catalog: Catalog, command: str) -> FileError:
    key, value = entry.key, _describe(entry.node)
    if owners := catalog.commands_with(key):
        advice = f"It belongs under `{'` or `'.join(f'{name}:' for name in owners)}`."
    elif key == "<<":
        advice = "Merge keys are not supported. Put shared flags at the top level."
    else:
        is_section = isinstance(entry.node, yaml.MappingNode)
        names = catalog.by_command if is_section else catalog.by_command[command]
        advice = suggestion(key, names) or f"`phasesplit {command} --help` lists the flags."
    value = "its value is hidden" if _SECRET_KEY.search(key) else value
    return FileError(path, entry.line, f"{command} has no flag {shown(key)} ({value}). {advice}")


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return f"the value {shown(node.value)}"
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"


def _line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
