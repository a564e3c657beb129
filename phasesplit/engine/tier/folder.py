"""The KV tier's folder, which only its owner can enter, because KV reveals the prompts."""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from phasesplit.core.errors import StartupError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOCK_WAIT_S, _LOCK_POLL_S = 2.0, 0.002
_SEGMENT_NAME = re.compile(r"([1-9][0-9]*)\.kv")


class OpenFolder:
    """Files are named relative to the open folder, so nobody can swap it after it was checked."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def lock(self) -> None:
        """Wait to be the only writer, until the folder is closed or this process dies."""
        deadline_s = time.monotonic() + _LOCK_WAIT_S
        while time.monotonic() < deadline_s:
            with suppress(BlockingIOError):
                return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(_LOCK_POLL_S)
        raise TimeoutError(errno.ETIMEDOUT, "Another worker has not finished its write")

    def segment_sizes(self) -> dict[int, int]:
        """The size of each segment by its number, oldest first. Other files are left alone."""
        names = os.listdir(self._descriptor)  # noqa: PTH208
        matches = filter(None, map(_SEGMENT_NAME.fullmatch, names))
        sizes = {}
        for number in sorted(int(match[1]) for match in matches):
            with suppress(FileNotFoundError):
                status = os.stat(f"{number}.kv", dir_fd=self._descriptor, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    sizes[number] = status.st_size
        return sizes

    def open(self, number: int, mode: Literal["rb", "ab"]) -> BinaryIO:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._descriptor)

        return open(f"{number}.kv", mode, opener=opener)

    def delete(self, number: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{number}.kv", dir_fd=self._descriptor)


class PrivateFolder:
    """A subfolder of the operator's, which may be shared with other users, as /dev/shm is."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"phasesplit-kv-{os.geteuid()}"

    def check(self) -> None:
        """Raise if the folder can never be used. A full disk may clear up."""
        try:
            with self.open():
                if not os.access(self.path, os.W_OK):
                    raise PermissionError(errno.EACCES, "It is read-only")
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise StartupError(
                    f"--kv-cache-dir: cannot use {self.path}: {error.strerror}."
                ) from None

    @property
    def identity(self) -> str:
        """Equal in the processes that see the same folder, even from different containers."""
        try:
            status, boot_id = self.path.stat(), Path("/proc/sys/kernel/random/boot_id").read_text()
        except OSError:
            return os.urandom(16).hex()
        return f"{boot_id.strip()}/{status.st_dev}/{status.st_ino}"

    @contextmanager
    def open(self) -> Iterator[OpenFolder]:
        """It is made again if it has been deleted, which is how an operator clears the tier."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EACCES, "It belongs to another user")
            if status.st_mode & 0o077:
                os.fchmod(descriptor, 0o700)
            yield OpenFolder(descriptor)
        finally:
            os.close(descriptor)
