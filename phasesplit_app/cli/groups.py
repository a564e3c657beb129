"""Flag groups: several commands share a set of flags, and receive them as a single value."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    """In `Annotated[Value, Group(build)]`, the parameters of `build` become the command's flags."""

    build: Callable[..., Any]


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that typer sees each group's flags in place of the group's parameter.

    The wrapper calls each group's `build` with its flags, and passes the result to the command.
    Groups may be nested.
    """
    flags: list[inspect.Parameter] = []
    builders: dict[str, Callable[..., Any]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        marker = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(marker, Group):
            builders[name] = with_groups(marker.build)
            flags += inspect.signature(builders[name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        for name, build in builders.items():
            values[name] = build(
                **{flag: values.pop(flag) for flag in inspect.signature(build).parameters}
            )
        return command(**values)

    run.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
