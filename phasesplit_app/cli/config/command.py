"""Gives every command `--config` and its variables, and the servers `--log-level`."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Context, Option
from typer.core import TyperCommand

from phasesplit_app.cli.config.flags import Catalog, Setting
from phasesplit_app.cli.config.variables import PREFIX, likely_typos
from phasesplit_app.cli.groups import Group
from phasesplit_app.cli.terminal import say
from phasesplit_app.logs import LogLevel, configure_logging

SERVERS = ("serve", "worker", "router", "batch")
_SETTINGS = "phasesplit.settings"
"""In the context's `meta`: each parameter's `Setting`."""


def _load_settings(context: Context, path: Path | None) -> Path | None:
    """Make the settings the parameters' defaults. It runs before the other flags are converted."""
    if path or any(name.startswith(PREFIX) for name in os.environ):
        from phasesplit_app.cli.config.layers import read_settings

        root: Any = context.find_root().command
        catalog, name = Catalog.of(root.commands, SERVERS), str(context.command.name)
        for warning in likely_typos(catalog):
            say(warning, style="yellow")
        settings = context.meta[_SETTINGS] = read_settings(catalog, name, name in SERVERS, path)
        context.default_map = {parameter: each.value for parameter, each in settings.items()}
    return path


_config = partial(Option, metavar="FILE", is_eager=True, callback=_load_settings)
_CONFIG_HELP = "A YAML file with flags' names as keys."


def _common_flags(config: Annotated[Path | None, _config(help=_CONFIG_HELP)] = None) -> None:
    pass


def _server_flags(
    config: Annotated[
        Path | None, _config(help=f"{_CONFIG_HELP} PHASESPLIT_<FLAG> also sets any flag.")
    ] = None,
    log_level: Annotated[
        LogLevel,
        Option(case_sensitive=False, metavar="LEVEL", help="debug, info, warning or error."),
    ] = LogLevel.INFO,
) -> None:
    configure_logging(log_level)


def with_config(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that it has this module's flags, as one more group."""
    group = Group(_server_flags if command.__name__ in SERVERS else _common_flags)
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = inspect.Parameter("configured", keyword, annotation=Annotated[None, group])

    @functools.wraps(command)
    def run(configured: None, **values: Any) -> Any:
        return command(**values)

    signature = inspect.signature(command)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])  # type: ignore[attr-defined]
    return run


class ConfiguredCommand(TyperCommand):
    """Names the file or the variable that a value came from."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, args)
        except BadParameter as error:
            setting = _settings_in_use(ctx).get(getattr(error.param, "name", ""))
            if setting is None:
                raise
            raise setting.error(error.message or "It needs a value") from None
        if self.name in SERVERS:
            _announce(_settings_in_use(ctx).values())
        return rest


def _settings_in_use(context: Any) -> dict[str, Setting]:
    """The settings that the command line has not overridden."""
    return {
        name: setting
        for name, setting in context.meta.get(_SETTINGS, {}).items()
        if getattr(context.get_parameter_source(name), "name", "") == "DEFAULT_MAP"
    }


def _announce(settings: Iterable[Setting]) -> None:
    names: dict[str, list[str]] = {}
    for setting in settings:
        names.setdefault(setting.source, []).append(setting.name)
    for source, used in names.items():
        say(f"From {source}: {', '.join(used)}", style="dim")
