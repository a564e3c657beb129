"""Reads text files one line at a time, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

from phasesplit.core.errors import PhasesplitError

MAX_LINE_BYTES = 16 << 20


class FileError(PhasesplitError):
    """A file cannot be used. The message names it, and the line if there is one."""

    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{path}{f', line {line}' if line else ''}: {problem}")
        self.problem = problem


def numbered_lines(path: Path) -> Iterator[tuple[int, str | FileError]]:
    """Yield (line number, text). A bad line yields a FileError, so the caller can skip it."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), ""), 1):
                if len(line) == MAX_LINE_BYTES and not line.endswith("\n"):
                    yield number, FileError(path, number, "it is over the limit of 16 MiB.")
                    while line and not line.endswith("\n"):
                        line = stream.readline(MAX_LINE_BYTES)
                elif _is_text(line):
                    yield number, line
                else:
                    yield number, FileError(path, number, "it is not UTF-8. Save it as UTF-8.")
    except OSError as error:
        raise FileError(path, None, f"{error.strerror}.") from None


def text_lines(path: Path) -> Iterator[str]:
    for _, line in numbered_lines(path):
        if isinstance(line, FileError):
            raise line
        yield line


def _is_text(line: str) -> bool:
    try:
        return b"\0" not in line.encode()
    except UnicodeEncodeError:
        return False
