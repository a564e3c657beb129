"""Checks and writes output files, so that no result is lost and no input is overwritten."""

import errno
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from phasesplit.core.errors import PhasesplitError
from phasesplit_app.files.lines import FileError

STANDARD_OUTPUT = Path("-")
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Raise FileError if an output is unwritable or is also an input. Call it before long work."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise FileError(path, None, "this command already uses it. Choose another name.")
        taken.add(path.resolve())
        try:
            if path.is_dir():
                raise FileError(path, None, "it is a folder.")
            if path.exists() and not os.access(path, os.W_OK):
                raise FileError(path, None, "it cannot be written.")
            if path != STANDARD_OUTPUT and not path.exists():
                tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise FileError(path, None, f"it cannot be written: {error.strerror}.") from None


def write_output(path: Path, content: bytes) -> None:
    """Write a file and a final newline. If that fails, an earlier file of that name is intact."""
    try:
        if path == STANDARD_OUTPUT:
            sys.stdout.buffer.write(content + b"\n")
            sys.stdout.flush()
        elif not _replace(path, content + b"\n"):
            path.write_bytes(content + b"\n")
    except OSError as error:
        if path == STANDARD_OUTPUT:
            with suppress(OSError):  # Or its buffer would fail again when Python exits.
                sys.stdout.close()
        raise FileError(path, None, f"it cannot be written: {error.strerror}.") from None


@contextmanager
def independent_outputs() -> Iterator[Callable[[Path, bytes], bool]]:
    """Yield a `write_output` that returns whether it succeeded, so that every output is tried.

    The failures are raised together at the end.
    """
    failures = []

    def try_writing(path: Path, content: bytes) -> bool:
        try:
            write_output(path, content)
        except FileError as failure:
            failures.append(str(failure))
            return False
        return True

    yield try_writing
    if failures:
        raise PhasesplitError(" ".join(failures))


def _replace(path: Path, content: bytes) -> bool:
    """Write a temporary file and rename it. Return False if `path` can only be written in place.

    That is so for a pipe or a device, a file in a read-only folder, and a file that is mounted.
    """
    if path.exists() and not path.is_file():
        return False
    path = path.resolve()  # Keep a symbolic link, and replace what it points to.
    temporary = path.with_name(f".phasesplit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, temporary)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())  # Some file systems report a full disk only now.
        temporary.replace(path)
    except OSError as error:
        if error.errno not in _CANNOT_REPLACE:
            raise
        return False
    finally:
        with suppress(OSError):
            temporary.unlink()
    return True
