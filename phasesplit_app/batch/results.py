"""Writes a file in OpenAI's batch output format.

Records are in the order of the input, so the file itself shows where to resume.
"""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic_core import from_json, to_json

from phasesplit_app.batch.entries import Entry
from phasesplit_app.files.lines import FileError

FORMAT_VERSION = 1
_SUCCESS_SUFFIX = b'"error":null}\n'


@dataclass(frozen=True)
class Response:
    status_code: int
    request_id: str
    body: bytes
    """JSON on one line."""


def record_of(entry: Entry, response: Response | None) -> bytes:
    """Return an entry's output line. `response` is None if the entry has a `problem`."""
    error = None
    if response is None:
        error = {"code": entry.problem_code, "message": f"Line {entry.line}: {entry.problem}"}
    elif response.status_code != 200:
        response = _with_json_error(response)
        cause = from_json(response.body)["error"]
        message = f"Line {entry.line}: {cause['message']}"
        error = {"code": cause["code"] or cause["type"], "message": message}
    reply = b"null"
    if response:
        values = (response.status_code, to_json(response.request_id), response.body)
        reply = b'{"status_code":%d,"request_id":%b,"body":%b}' % values
    rest = (entry.line, to_json(entry.custom_id), reply, to_json(error))
    return _record_prefix(entry) + b'"line":%d,"custom_id":%b,"response":%b,"error":%b}\n' % rest


def _with_json_error(response: Response) -> Response:
    """Wrap an error that the HTTP library wrote as plain text, as the API's own errors are."""
    if response.body.startswith(b"{"):
        return response
    text = " ".join(response.body[:300].decode(errors="replace").split())
    error = {"message": text, "type": "server_error", "code": None}
    return replace(response, body=to_json({"error": error}))


def _record_prefix(entry: Entry) -> bytes:
    """The start of an entry's record. It depends only on the input, so resuming can check it."""
    return b'{"format_version":%d,"id":"batch_req_%b",' % (FORMAT_VERSION, entry.digest.encode())


class Results:
    """The output file, locked against other jobs, with counts of the records in it."""

    def __init__(self, path: Path) -> None:
        self.done = self.failed = 0
        self.first_error = ""
        self._path = path
        if path.exists() and not path.is_file():
            raise FileError(path, None, "the output must be a regular file, to allow resuming.")
        with self._translate_errors():
            self._file = path.open("ab+")
            try:
                # lockf, because Ray's processes would inherit an flock, and may outlive this one.
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                self._file.close()
                raise FileError(path, None, "another job is writing to it.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._translate_errors(), self._file:
            os.fsync(self._file.fileno())

    def skip_done(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Check the file against the input, and return the entries that have no record yet."""
        file = self._file
        with self._translate_errors():
            file.seek(0)
            for entry in entries:
                start, prefix = file.tell(), _record_prefix(entry)
                if not prefix.startswith(file.read(len(prefix))):
                    raise self._mismatch(f"is not the reply to line {entry.line} of this input")
                if not (record := file.readline()).endswith(b"\n"):
                    file.truncate(start)  # Drop a record that a kill left half written.
                    return itertools.chain([entry], entries)
                self._count(record)
            if file.read(1):
                raise self._mismatch("is past the end of this input")
        return iter(())

    def write(self, record: bytes) -> None:
        with self._translate_errors():
            self._file.write(record)
            self._file.flush()
        self._count(record)

    def _count(self, record: bytes) -> None:
        self.done += 1
        if not record.endswith(_SUCCESS_SUFFIX):
            self.failed += 1
            ending = record.rpartition(b'"message":"')[2].removesuffix(b'"}}\n')
            self.first_error = self.first_error or ending.decode(errors="replace")

    def _mismatch(self, how: str) -> FileError:
        problem = f"this record {how} and model. The file is unchanged. Choose another --output."
        return FileError(self._path, self.done + 1, problem)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(self._path, None, f"cannot write to it: {error.strerror}.") from None
