"""Length-prefixed frames on a Unix socket, in a folder that only this user can enter."""

import asyncio
import os
import stat
import struct
from pathlib import Path
from typing import cast

from phasesplit.core.errors import StartupError

FOLDER_PREFIX = "phasesplit-"
_LENGTH = struct.Struct("<I")


class FramedProtocol(asyncio.Protocol):
    """A subclass collects what it has to send, and calls `flush_soon`.

    All that one iteration of the event loop collects then goes out as one frame.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._is_flush_due = False

    def take_frame(self) -> bytes:
        """Return what has been collected, and start anew."""
        raise NotImplementedError

    def frame_received(self, frame: bytes) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            frame = bytes(received[_LENGTH.size : end])
            del received[:end]
            self.frame_received(frame)

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._is_flush_due = False
        if (frame := self.take_frame()) and not self.transport.is_closing():
            self.transport.write(_LENGTH.pack(len(frame)) + frame)


def socket_in(folder: str) -> str:
    return str(Path(folder, "scheduler"))


def check_private(socket_path: str) -> None:
    """The link has no other protection, so both sides check its folder before each use."""
    folder = Path(socket_path).parent
    status = folder.lstat()
    is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    if not is_own or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise StartupError(f"{folder} must be a folder that only this user can enter.")
