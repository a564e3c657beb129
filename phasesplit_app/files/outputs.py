"""Checks and writes output files, so that no result is lost and no input is overwritten."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from phasesplit_app.files.lines import FileError

STANDARD_OUTPUT = Path("-")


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
    try:
        if path == STANDARD_OUTPUT:
            sys.stdout.buffer.write(content + b"\n")
        else:
            path.write_bytes(content + b"\n")
    except OSError as error:
        raise FileError(path, None, f"it cannot be written: {error.strerror}.") from None
