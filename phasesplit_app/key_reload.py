"""Reloads the key files while a server runs.

Only the process that the user started reads them. The router may be on another node, and a
restarted front end must get the last good keys even if a file is broken at that moment.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from phasesplit.core.errors import StartupError
from phasesplit.rpc.credentials import CallerAccess, check_admin_keys, read_file
from phasesplit.rpc.key_list import parse_keys

POLL_INTERVAL_S = 1.0

_NOT_RELOADED = "The keys were not reloaded, and the old ones stay in use. %s"

_log = logging.getLogger("router.keys")


class _Version(NamedTuple):
    content: bytes = b""
    inode: int = 0
    error: str = ""
    """Why the file could not be read."""


class KeyFiles:
    """Polls the files' contents, which also works on network file systems and Kubernetes."""

    def __init__(self, access: CallerAccess) -> None:
        self._access = access
        # A pipe, as in `--api-key-file <(command)`, can be read only once.
        files = filter(None, (access.api_key_file, access.admin_key_file))
        self.paths = [
            f for f in files if f.is_file() or not (f.exists() or f.is_relative_to("/dev"))
        ]
        self._previous: dict[Path, _Version] = {}
        self._handled: dict[Path, _Version] = {}
        self._accepted: dict[Path, _Version] = {}

    def poll(self) -> CallerAccess | None:
        """Return the new keys, if there are any. A change counts once two polls agree on it."""
        previous, self._previous = self._previous, {path: _read(path) for path in self.paths}
        if self._previous != previous or previous == self._handled:
            return None
        handled, self._handled = self._handled, previous
        access, accepted = self._access, {}
        for path, version in previous.items():  # One broken file does not hold up the other.
            try:
                access, accepted[path] = self._parse(access, path, version), version
            except StartupError as error:
                if version != handled.get(path):
                    _log.warning(_NOT_RELOADED, error)
        try:
            check_admin_keys(access)
        except StartupError as error:
            _log.warning(_NOT_RELOADED, error)
            return None
        self._accepted |= accepted
        if access == self._access:
            return None
        old, new = ({*each.api_keys, *each.admin_keys} for each in (self._access, access))
        counts = len(new - old), len(old - new), len(new)
        _log.info("Reloaded the keys: %d added, %d removed, %d in all.", *counts)
        self._access = access
        return access

    def _parse(self, access: CallerAccess, path: Path, version: _Version) -> CallerAccess:
        (content, inode, error), before = version, self._accepted.get(path, _Version())
        if error:
            raise StartupError(error)
        # A key that is cut short would still be a valid key, and an easier one to guess. A file
        # that was renamed into place is whole.
        has_lost_newline = content and not _ends_line(content) and _ends_line(before.content)
        if has_lost_newline and inode == before.inode:
            raise StartupError(f"{path} looks half-written. End its last line with a newline.")
        if path == access.api_key_file:
            keys = parse_keys(content, str(path), allows_settings=True)
            return replace(access, api_keys=tuple(keys), key_settings=keys)
        return replace(
            access, admin_keys=tuple(parse_keys(content, str(path), allows_settings=False))
        )


def _read(path: Path) -> _Version:
    try:
        return _Version(read_file(path), path.stat().st_ino)
    except (StartupError, OSError) as error:
        return _Version(error=str(error))


def _ends_line(content: bytes) -> bool:
    return content.endswith((b"\n", b"\r"))


async def watch_keys(access: CallerAccess, set_keys: Callable[[CallerAccess], None]) -> None:
    """Call `set_keys` after each change to the key files, until cancelled."""
    files = KeyFiles(access)
    while files.paths:
        # On a thread, so that a slow file system does not hold up the streams.
        if changed := await asyncio.to_thread(files.poll):
            set_keys(changed)
        await asyncio.sleep(POLL_INTERVAL_S)
