"""Reads back the versioned JSON files that the commands save: load-test results and profiles."""

from pathlib import Path
from typing import TypeVar

from pydantic_core import ValidationError, from_json

from phasesplit_app.files.lines import FileError

MAX_SAVED_BYTES = 4 << 30
Saved = TypeVar("Saved")


def read_saved(path: Path, schema: type[Saved], version: int, key: str, expected: str) -> Saved:
    """Parse and validate a file as the dataclass `schema`, or raise FileError.

    A file with nothing under `key` is another kind of file. `expected` names the right kind.
    """
    from pydantic import TypeAdapter  # Slow to import, and most commands do not need it.

    try:
        if (size := path.stat().st_size) > MAX_SAVED_BYTES:
            raise FileError(path, None, f"it has {size:,} bytes. The limit is 4 GiB.")
        saved = from_json(path.read_text("utf-8-sig"))
        if not (isinstance(saved, dict) and "format_version" in saved and saved.get(key)):
            raise FileError(path, None, f"it is not {expected}.")
        if (found := saved["format_version"]) != version:
            problem = f"its format_version is {found!r:.20}, but this release reads {version}."
            raise FileError(path, None, f"{problem} Upgrade phasesplit.")
        return TypeAdapter(schema).validate_python(saved)
    except OSError as error:
        raise FileError(path, None, f"{error.strerror}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}."
        raise FileError(path, None, problem) from None
    except ValueError as error:
        raise FileError(path, None, f"it is not JSON: {error}.") from None
