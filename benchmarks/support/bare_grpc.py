"""Just enough of an HTTP/2 client to count the messages of gRPC streams.

gRPC's own Python client takes as much CPU for a message as the server does, so on a small machine
it would be the bottleneck. This one has no flow control, and ignores the server's headers.
"""

import asyncio
import itertools
import struct
from collections.abc import AsyncIterator

# RFC 9113.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE, _WINDOW_BYTES = 4, 1 << 30
_FRAME = struct.Struct(">IBI")
"""The length and the type in one word, then the flags and the stream's id."""
_MESSAGE = struct.Struct(">BI")
"""gRPC's prefix: whether it is compressed, and its length."""


class BareGrpcConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self._received = b""
        self._stream_ids = itertools.count(1, 2)
        self._streams: dict[int, asyncio.Queue[bytes | None]] = {}

    async def call(self, path: str, request: bytes) -> AsyncIterator[bytes]:
        """Yield each message of the response. `request` must fit in a frame of 16 KiB."""
        stream_id = next(self._stream_ids)
        queue = self._streams[stream_id] = asyncio.Queue()
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        headers |= {"te": "trailers", "content-type": "application/grpc"}
        # Each is an HPACK literal that is not indexed.
        block = "".join(f"\0{len(name):c}{name}{len(v):c}{v}" for name, v in headers.items())
        self._send(_HEADERS, _END_HEADERS, stream_id, block.encode())
        self._send(_DATA, _END_STREAM, stream_id, _MESSAGE.pack(0, len(request)) + request)
        data = b""
        while (more := await queue.get()) is not None:
            data += more
            while len(data) >= _MESSAGE.size:
                if len(data) < (end := _MESSAGE.size + _MESSAGE.unpack_from(data)[1]):
                    break
                yield data[_MESSAGE.size : end]
                data = data[end:]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.write(_PREFACE)
        self._send(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES))
        self._send(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WINDOW_BYTES))

    def connection_lost(self, error: Exception | None) -> None:
        for queue in self._streams.values():
            queue.put_nowait(None)

    def data_received(self, data: bytes) -> None:
        data, start = self._received + data, 0
        while len(data) - start >= _FRAME.size:
            word, flags, stream_id = _FRAME.unpack_from(data, start)
            if (end := start + _FRAME.size + (word >> 8)) > len(data):
                break
            kind, payload, start = word & 0xFF, data[start + _FRAME.size : end], end
            if kind == _DATA:
                self._streams[stream_id].put_nowait(payload)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._send(kind, _ACK, 0, payload if kind == _PING else b"")
            elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                self._streams[stream_id].put_nowait(None)
        self._received = data[start:]

    def _send(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        self._transport.write(_FRAME.pack(len(payload) << 8 | kind, flags, stream_id) + payload)
