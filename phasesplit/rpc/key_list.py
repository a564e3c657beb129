"""The format of a key file, or of a variable that holds keys.

Each line has one key, or several with commas between them. API keys may be followed by settings:

    OLD_KEY,NEW_KEY name=search rpm=600 tpm=200000  # A comment

A mistyped line may have a key anywhere in it, so an error gives the line's number and not its text.
"""

import re
from typing import NamedTuple

from phasesplit.core.errors import StartupError

_KEY = re.compile(r"[!-~]{1,1024}")
_END_OF_KEYS = re.compile(r"(?<=[^,\s])\s+(?=[^,\s])")
"""White space that is not next to a comma."""
_LIMIT = (
    re.compile(r"[1-9][0-9]{0,11}"),
    "a whole number above 0, of up to 12 digits and no commas",
)
_SETTINGS = {
    "name": (re.compile(r"[\w.@:/-]{1,64}", re.ASCII), "1 to 64 ASCII letters, digits or _.@:/-"),
    "rpm": _LIMIT,
    "tpm": _LIMIT,
}
"""The form of each setting's value, and that form in words."""


class KeySettings(NamedTuple):
    """An API key's name and rate limits. Keys with the same name are one tenant, and share them."""

    name: str = ""
    rpm: int = 0
    """Requests per minute. 0 means no limit."""
    tpm: int = 0
    """Prompt and output tokens per minute. 0 means no limit."""


def checked_key(key: str, source: str) -> str:
    if not _KEY.fullmatch(key):
        # Unlike other errors, this one must not show the value.
        raise StartupError(f"{source} must be 1 to 1024 ASCII characters, with no spaces.")
    return key


def parse_keys(content: bytes, source: str, allows_settings: bool) -> dict[str, KeySettings]:
    """Return each key with its settings, in order. `source` names the content in errors."""
    by_key: dict[str, KeySettings] = {}
    by_name: dict[str, KeySettings] = {}
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        if line.lstrip().startswith("#"):
            continue
        where = f"line {number} of {source}"
        keys, settings = _parse_line(line.strip(), where)
        if settings.name and not allows_settings:
            raise StartupError(f"There are settings on {where}. Only API keys can have them.")
        if settings.name and by_name.setdefault(settings.name, settings) != settings:
            raise StartupError(
                f"The name on {where} has other limits on an earlier line. Give both the same."
            )
        for key in keys:
            if by_key.setdefault(key, settings) != settings:
                raise StartupError(f"A key on {where} has other settings on an earlier line.")
    if not by_key:
        # A secret that failed to mount must not leave the server open.
        raise StartupError(f"{source} holds no key. Give it one, or leave it out.")
    if by_key.keys() & by_name.keys():
        raise StartupError(
            f"A name in {source} is also a key. Names are logged, so choose another."
        )
    return by_key


def _parse_line(line: str, where: str) -> tuple[list[str], KeySettings]:
    listed, *rest = _END_OF_KEYS.split(line, maxsplit=1)
    keys = [key for part in listed.split(",") if (key := part.strip())]
    for key in keys:
        checked_key(key, f"Each key on {where}")
        if re.match(rf"({'|'.join(_SETTINGS)})=.", key, re.IGNORECASE):
            raise StartupError(
                f"There is a setting in place of a key on {where}. "
                "Put the key first, and then a space with no comma."
            )
    values: dict[str, str] = {}
    for word in "".join(rest).split():
        if word.startswith("#"):
            break
        setting, _, value = word.partition("=")
        if setting not in _SETTINGS:
            raise StartupError(
                f"Cannot read {where}. A key has no spaces, and only "
                "name=NAME, rpm=NUMBER and tpm=NUMBER may follow it."
            )
        form, described = _SETTINGS[setting]
        if not form.fullmatch(value) or setting in values:
            raise StartupError(f"On {where}, {setting}= must be given once, with {described}.")
        values[setting] = value
    if values and "name" not in values:
        raise StartupError(f"The key on {where} has a rate limit, so it needs name=NAME too.")
    limits = (int(values.get(setting, 0)) for setting in ("rpm", "tpm"))
    return keys, KeySettings(values.get("name", ""), *limits)
