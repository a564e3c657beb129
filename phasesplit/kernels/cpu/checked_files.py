"""The files of numba's cache of compiled code, with checksums."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
from numba.core.caching import IndexDataCacheFile

_CHECKSUM_BYTES = 8


class CheckedCacheFiles(IndexDataCacheFile):  # type: ignore[misc]
    """One function's index and code. A damaged file is a cache miss, so the kernel compiles again.

    numba would raise on a file that a power cut left empty, and would run code with a flipped bit.
    Each file ends with a checksum, which unpickling ignores.
    """

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # On a full disk, the kernel still runs.
            super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # Processes that rebuild an index at once may give one file name to different signatures.
        saved_key, data = super().load(key) or (None, None)
        return data if saved_key == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextlib.contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        buffer = io.BytesIO()
        yield buffer
        content = buffer.getvalue()
        with super()._open_for_write(path) as file:
            file.write(content + xxhash.xxh3_64_digest(content))


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == xxhash.xxh3_64_digest(content[:-_CHECKSUM_BYTES])
