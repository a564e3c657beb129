"""The flags of all commands, under the names that files and variables give them."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter, ValidationError

from phasesplit.core.errors import PhasesplitError

_short = reprlib.Repr()
_short.maxstring = 80
shown = _short.repr
"""A user's value, quoted, and cut to fit in a message."""

PROTECTS = re.compile(r"(key|secret)-file$|tls-(cert|key)$")
"""Flags whose empty value, as from an unfilled template, must not start an open server."""
EMPTY_ADVICE = "Give it a file, or remove it."


@dataclass(frozen=True)
class Setting:
    """A flag's value from a file or a variable."""

    value: Any
    origin: str
    """Where it is set, for messages: `FILE, line N: key`, or the variable's name."""
    source: str
    """The file's path, or "the environment"."""
    name: str
    """The key or the variable, as it was written."""

    def error(self, problem: str) -> PhasesplitError:
        return PhasesplitError(f"{self.origin} is {shown(self.value)}. {problem.rstrip('.')}.")


class Flag(NamedTuple):
    parameter: str
    """The name of the command's parameter."""
    main_key: str
    """`x`, for both `--x` and `--no-x`."""
    is_list: bool
    is_switch: bool
    is_negation: bool

    def value_of(self, setting: Setting) -> Any:
        """Return the setting's value in the form that typer takes as the parameter's default."""
        value = setting.value
        if self.is_list:
            return value if isinstance(value, list) else [value]
        if isinstance(value, list):
            raise setting.error("It takes one value, not a list")
        if self.is_switch:
            try:
                return TypeAdapter(bool).validate_python(value) != self.is_negation
            except ValidationError:
                raise setting.error("It must be true or false") from None
        return value


Flags = Mapping[str, Flag]
"""One command's flags by key, such as `max-queued`, `no-prefix-cache` or `model`."""


class Catalog(NamedTuple):
    by_command: Mapping[str, Flags]
    server_keys: frozenset[str]
    """The keys of the commands that start a server."""

    @classmethod
    def of(cls, commands: Mapping[str, Any], servers: Iterable[str]) -> Self:
        """`commands` are typer's, by name."""
        by_command = {name: _flags_of(command) for name, command in commands.items()}
        return cls(by_command, frozenset(key for name in servers for key in by_command[name]))

    def commands_with(self, key: str) -> list[str]:
        return [name for name, flags in self.by_command.items() if key in flags]


def _flags_of(command: Any) -> Flags:
    return {
        key_of(name): Flag(
            parameter.name,
            main_key=key_of(parameter.opts[0]),
            is_list=parameter.multiple or parameter.nargs != 1,
            is_switch=getattr(parameter, "is_flag", False),
            is_negation=name in parameter.secondary_opts,
        )
        for parameter in command.params
        for name in (*parameter.opts, *parameter.secondary_opts)
    }


def key_of(name: str) -> str:
    """`--max-queued`, `max_queued` and `Max Queued` are all the key `max-queued`."""
    return "-".join(name.lower().replace("_", " ").split()).lstrip("-")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """Return a sentence with the nearest known word, or "" if none is near."""
    nearest = difflib.get_close_matches(word[:100], list(known), 1, cutoff)
    return f"Did you mean {nearest[0]}?" if nearest else ""
