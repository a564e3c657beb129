"""Layers a command's environment variables over its config file, with pydantic-settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource

from phasesplit.core.errors import StartupError
from phasesplit_app.cli.config.file import read_file
from phasesplit_app.cli.config.flags import EMPTY_ADVICE, PROTECTS, Catalog, Flags, Setting
from phasesplit_app.cli.config.variables import PREFIX, flag_variables, prefix_of, upper

_JSON_LIST = re.compile(r"""\s*\[\s*["'\]]""")
"""The start of a list of texts. `[::1]:50061` is one value."""


class _Variables(EnvSettingsSource):
    def __init__(self, model: type[BaseSettings], prefix: str, flags: Flags) -> None:
        super().__init__(model, env_prefix=prefix)
        self.env_vars = flag_variables()
        self._flags = flags

    def __call__(self) -> dict[str, Any]:
        texts, settings = super().__call__(), {}
        for key, flag in self._flags.items():
            variable = self.env_prefix + upper(key)
            if os.environ.get(variable) == "" and PROTECTS.search(key):
                raise StartupError(f"{variable} is empty. {EMPTY_ADVICE}")
            if text := texts.get(upper(key)):
                setting = Setting(text, variable, "the environment", variable)
                is_json = flag.is_list and _JSON_LIST.match(text)
                settings[key] = _as_list(setting) if is_json else setting
        return _by_field(settings, self._flags)


def read_settings(
    catalog: Catalog, command: str, is_server: bool, path: Path | None
) -> dict[str, Setting]:
    """Return the setting of each parameter that has one, with a value that typer takes.

    `path` is the value of `--config`.
    """
    flags = catalog.by_command[command]
    # Other commands ignore the servers' plain variables: PHASESPLIT_PREFILL must not resize a pool
    # in `scale`, nor PHASESPLIT_TTFT become a load test's limit.
    plain = {key: flags[key] for key in flags if is_server or key not in catalog.server_keys}

    class Layered(BaseSettings, case_sensitive=True):
        @classmethod
        def settings_customise_sources(cls, *_: Any, **__: Any) -> Any:
            """The first source that sets a flag wins."""
            own, shared = _Variables(cls, prefix_of(command), flags), _Variables(cls, PREFIX, plain)
            named = (shared() | own()).get("CONFIG")
            file = path or (named and Path(named.value))
            levels = read_file(file, catalog, command, is_server) if file else ()
            from_file = (InitSettingsSource(cls, _by_field(each, flags)) for each in levels)
            return own, shared, *from_file

    fields: dict[str, Any] = {upper(key): (Any, None) for key in flags}
    merged = dict(create_model("Settings", __base__=Layered, **fields)())
    return {
        flag.parameter: setting
        for key, flag in flags.items()
        if key != "config" and (setting := merged[upper(key)])
    }


def _as_list(setting: Setting) -> Setting:
    try:
        return replace(setting, value=TypeAdapter(list[str]).validate_json(setting.value))
    except ValidationError:
        raise setting.error('A list must be JSON, like ["a", "b"]') from None


def _by_field(settings: Mapping[str, Setting], flags: Flags) -> dict[str, Setting]:
    """Put `no-x` in the field of `x`, so that either overrides the other from an earlier source."""
    fields: dict[str, Setting] = {}
    for key, setting in settings.items():
        field = upper(flags[key].main_key)
        if field in fields:
            raise setting.error(f"{fields[field].name} sets the same flag. Keep one")
        fields[field] = replace(setting, value=flags[key].value_of(setting))
    return fields
