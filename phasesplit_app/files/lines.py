"""Reads text files one line at a time, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

from phasesplit.core.errors import PhasesplitError

MAX_LINE_BYTES = 16 << 20
NOT_UTF8 = "it is not UTF-8. Save it as UTF-8."


class FileError(PhasesplitError):
    """A file cannot be used. The message names it, and the line if there is one."""

    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{path}{f', line {line}' if line else ''}: {problem}")
        self.problem = problem


def text_pieces(path: Path) -> Iterator[str]:
    """Yield a file's lines, and any that is too long in pieces. Check them with `is_text`."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            yield from iter(lambda: stream.readline(MAX_LINE_BYTES), "")
    except OSError as error:
        raise FileError(path, None, f"{error.strerror}.") from None


def numbered_lines(
    path: Path, pieces: Iterator[str] | None = None
) -> Iterator[tuple[int, str | FileError]]:
    """Yield (line number, text). A bad line yields a FileError, so the caller can skip it.

    Pass `pieces` if the file is already open: a pipe cannot be read twice.
    """
    pieces = pieces or text_pieces(path)
    for number, line in enumerate(pieces, 1):
        if len(line) == MAX_LINE_BYTES and not line.endswith("\n"):
            yield number, FileError(path, number, "it is over the limit of 16 MiB.")
            while line and not line.endswith("\n"):
                line = next(pieces, "")
        else:
            yield number, line if is_text(line) else FileError(path, number, NOT_UTF8)


def text_lines(path: Path, pieces: Iterator[str] | None = None) -> Iterator[str]:
    for _, line in numbered_lines(path, pieces):
        if isinstance(line, FileError):
            raise line
        yield line


def is_text(line: str) -> bool:
    try:
        return b"\0" not in line.encode()
    except UnicodeEncodeError:
        return False
