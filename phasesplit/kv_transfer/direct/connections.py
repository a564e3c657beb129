"""The two kinds of direct connection: a TCP socket, and a ring in shared memory.

Either is a `FrameWriter` on the sender and a `FrameReader` on the receiver, for one transfer after
another. Its socket carries records: a type, a size, and for most types that many bytes.
"""

import contextlib
import mmap
import select
import socket
import ssl
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property

from phasesplit.kv_transfer.frames import MAX_FRAME_BYTES, PREFIX_BYTES, TransferError
from phasesplit.kv_transfer.transport import KvRequest

NewBuffer = Callable[[int], memoryview]
"""Allocates host memory that the worker's device can copy to and from at full speed."""

_MAX_RECORD_BYTES = PREFIX_BYTES + MAX_FRAME_BYTES
_RING_SLOTS = 3
RING_BYTES = _RING_SLOTS * _MAX_RECORD_BYTES
_RECORD = struct.Struct("<II")
_LEAD_BYTES = 64
"""Room in a buffer for a record's type and size, which keeps its frame on a cache line."""


class _Record(IntEnum):
    REQUEST = 1
    FRAME = 2
    ERROR = 3
    """The transfer has failed, for the reason that follows."""
    SLOT_FREE = 4


class Connection(ABC):
    """What both kinds share: requests, errors and the socket's lifetime."""

    transport: str

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # A blocking call moves a whole frame without the GIL.
        self._socket = sock

    @abstractmethod
    def reserve(self, size_bytes: int) -> memoryview: ...

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def read(self) -> memoryview: ...

    @abstractmethod
    def end_transfer(self) -> None:
        """Called at both ends after a transfer's last frame."""

    def send_request(self, request: KvRequest) -> None:
        self._send_record(_Record.REQUEST, request.encode())

    def read_request(self) -> KvRequest:
        return KvRequest.decode(receive(self._socket, self._next_record(_Record.REQUEST)))

    def send_error(self, reason: str) -> None:
        self._send_record(_Record.ERROR, reason.encode())

    def is_reusable(self) -> bool:
        """Between transfers, a sender says nothing unless it hangs up."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def abort(self) -> None:
        # A TLS socket's own method would switch off encryption under the thread that is using it.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _next_record(self, wanted: _Record) -> int:
        """Read the start of a record, and return its size."""
        kind, size_bytes = _RECORD.unpack(receive(self._socket, _RECORD.size))
        if size_bytes > _MAX_RECORD_BYTES or kind not in (wanted, _Record.ERROR):
            raise TransferError(f"a record of type {kind} and {size_bytes} bytes is unexpected")
        if kind == _Record.ERROR:
            raise TransferError(receive(self._socket, size_bytes).decode(errors="replace"))
        return int(size_bytes)

    def _send_record(self, kind: _Record, data: bytes) -> None:
        self._send(_RECORD.pack(kind, len(data)) + data)

    def _send(self, data: bytes | memoryview) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise TransferError(f"the connection failed: {error}") from None


class SocketConnection(Connection):
    """Sends each frame from a staging buffer, and receives it into one."""

    transport = "socket"

    def __init__(self, sock: socket.socket, new_buffer: NewBuffer) -> None:
        super().__init__(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._new_buffer = new_buffer
        self._end = 0

    @cached_property
    def _buffer(self) -> memoryview:
        return self._new_buffer(_LEAD_BYTES + _MAX_RECORD_BYTES)

    def end_transfer(self) -> None:
        """Give the buffer back, since a worker may have hundreds of idle connections."""
        vars(self).pop("_buffer", None)

    def close(self) -> None:
        super().close()
        self.end_transfer()

    def reserve(self, size_bytes: int) -> memoryview:
        _RECORD.pack_into(self._buffer, _LEAD_BYTES - _RECORD.size, _Record.FRAME, size_bytes)
        self._end = _LEAD_BYTES + size_bytes
        return self._buffer[_LEAD_BYTES : self._end]

    def send(self) -> None:
        self._send(self._buffer[_LEAD_BYTES - _RECORD.size : self._end])

    def read(self) -> memoryview:
        frame = self._buffer[: self._next_record(_Record.FRAME)]
        receive_into(self._socket, frame)
        return frame


class SharedMemoryConnection(Connection):
    """Builds each frame in the next slot of a ring. The socket says which are full or free."""

    transport = "shared memory"

    def __init__(self, sock: socket.socket, ring_fd: int, is_sender: bool) -> None:
        super().__init__(sock)
        self._is_sender = is_sender
        self._ring = memoryview(mmap.mmap(ring_fd, RING_BYTES))
        self._frames = 0
        self._busy_slots = 0
        """The slots that the receiver has been sent, and has not yet said are free."""
        self._size_bytes = 0

    def reserve(self, size_bytes: int) -> memoryview:
        self._wait_for_slots(_RING_SLOTS - 1)
        self._size_bytes = size_bytes
        return self._next_slot(size_bytes)

    def send(self) -> None:
        self._send(_RECORD.pack(_Record.FRAME, self._size_bytes))

    def read(self) -> memoryview:
        self._free_slot()
        return self._next_slot(self._next_record(_Record.FRAME))

    def end_transfer(self) -> None:
        """Leave every slot free, so that the socket's next record is a request."""
        if self._is_sender:
            self._wait_for_slots(0)
        else:
            self._free_slot()

    def close(self) -> None:
        super().close()
        self._ring = memoryview(b"")  # Unmap it now, even if a traceback still holds this object.

    def _next_slot(self, size_bytes: int) -> memoryview:
        start = self._frames % _RING_SLOTS * _MAX_RECORD_BYTES
        self._frames += 1
        self._busy_slots += 1
        return self._ring[start : start + size_bytes]

    def _wait_for_slots(self, max_busy: int) -> None:
        while self._busy_slots > max_busy:
            self._next_record(_Record.SLOT_FREE)
            self._busy_slots -= 1

    def _free_slot(self) -> None:
        if self._busy_slots:
            self._busy_slots -= 1
            # If the sender has hung up, the next read says why.
            with contextlib.suppress(TransferError):
                self._send_record(_Record.SLOT_FREE, b"")


def receive(sock: socket.socket, size_bytes: int) -> bytes:
    data = bytearray(size_bytes)
    receive_into(sock, memoryview(data))
    return bytes(data)


def receive_into(sock: socket.socket, view: memoryview) -> None:
    flags = 0 if isinstance(sock, ssl.SSLSocket) else socket.MSG_WAITALL
    try:
        while view:
            if not (size_bytes := sock.recv_into(view, len(view), flags)):
                raise TransferError("the other worker closed the connection")
            view = view[size_bytes:]
    except OSError as error:
        raise TransferError(f"the connection failed: {error}") from None
