"""The frames of a KV stream: HEADER, then any mix of ROWS and WAITING, then FIRST_TOKEN.

A frame is 32 bytes and a payload. The 32 bytes are little-endian: a 64-bit checksum of all that
follows it, then as 32-bit numbers the kind, the layers (start, stop, step) and the tokens (start,
stop). The checksum is seeded with the attempt's id, so a frame of another attempt fails it.
"""

import ctypes
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import xxhash

from phasesplit.core.errors import PhasesplitError

LAYOUT = "layers, tokens, keys then values, heads, head size; frame version 1"
"""Part of the model's fingerprint, so that workers with different formats refuse each other."""
FRAME_BYTES = 1 << 20
"""The payload size at which Python's gRPC is quickest."""
MAX_FRAME_BYTES = 4 << 20

_CHECKSUM = struct.Struct("<Q")
_FIELDS = struct.Struct("<6I")
_PREFIX_BYTES = _CHECKSUM.size + _FIELDS.size
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class TransferError(PhasesplitError):
    """KV did not arrive whole."""


class Kind(IntEnum):
    HEADER = 1
    """A KvHeader message."""
    ROWS = 2
    """KV, laid out as LAYOUT says."""
    WAITING = 3
    """Empty. The sender is alive, and the KV is not computed yet."""
    FIRST_TOKEN = 4
    """A SampledToken message."""


@dataclass(frozen=True)
class Frame:
    kind: Kind
    payload: memoryview | bytes = b""
    layers: range = range(0)
    tokens: range = range(0)

    def encode(self, attempt_id: int) -> bytes:
        layers, tokens = self.layers, self.tokens
        fields = _FIELDS.pack(
            self.kind, layers.start, layers.stop, layers.step, tokens.start, tokens.stop
        )
        checksum = xxhash.xxh3_64(fields, seed=attempt_id)
        checksum.update(self.payload)
        return _joined(_CHECKSUM.pack(checksum.intdigest()) + fields, self.payload)


def _joined(prefix: bytes, payload: memoryview | bytes) -> bytes:
    """Concatenate into `bytes`, which gRPC requires, without holding the GIL during the copy."""
    joined: bytes = _unfilled_bytes(None, len(prefix) + len(payload))
    target, source = (np.frombuffer(each, np.uint8).ctypes.data for each in (joined, payload))
    ctypes.memmove(target, prefix, len(prefix))
    ctypes.memmove(target + len(prefix), source, len(payload))
    return joined


def decode_frame(data: bytes, attempt_id: int) -> Frame:
    if len(data) < _PREFIX_BYTES:
        raise TransferError(f"a frame of {len(data)} bytes is too short")
    view = memoryview(data)
    checksum = xxhash.xxh3_64(seed=attempt_id)
    checksum.update(view[_CHECKSUM.size :])
    if _CHECKSUM.unpack_from(data) != (checksum.intdigest(),):
        raise TransferError("a frame failed its checksum")
    kind, *numbers = _FIELDS.unpack_from(data, _CHECKSUM.size)
    try:
        return Frame(Kind(kind), view[_PREFIX_BYTES:], range(*numbers[:3]), range(*numbers[3:]))
    except ValueError as error:
        raise TransferError(f"a frame is malformed: {error}") from None


def frame_extents(layers: range, tokens: range, frame_rows: int) -> Iterator[tuple[range, range]]:
    """Cut layers x tokens into frames of up to `frame_rows` rows, in the order of computation.

    A row is the KV of one token in one layer.
    """
    pieces = math.ceil(len(tokens) / frame_rows)
    frame_tokens = math.ceil(len(tokens) / pieces)
    frame_layers = frame_rows // frame_tokens
    for layer in range(0, len(layers), frame_layers):
        for token in range(0, len(tokens), frame_tokens):
            yield layers[layer : layer + frame_layers], tokens[token : token + frame_tokens]


class Coverage:
    """Checks that ROWS frames cover what was asked for, each row exactly once."""

    def __init__(self, layers: range, tokens: range, row_bytes: int) -> None:
        self._next_token = dict.fromkeys(layers, tokens.start)
        self._end_token = tokens.stop
        self._row_bytes = row_bytes

    def add(self, frame: Frame) -> None:
        layers, tokens, size = frame.layers, frame.tokens, len(frame.payload)
        expected = len(layers) * len(tokens) * self._row_bytes
        if size != expected or not 0 < size <= max(MAX_FRAME_BYTES, self._row_bytes):
            raise TransferError(f"a frame holds {size} bytes of KV, and its range takes {expected}")
        for layer in layers:
            if self._next_token.get(layer) != tokens.start or tokens.stop > self._end_token:
                raise TransferError(f"a frame of layer {layer} is missing, repeated or unexpected")
            self._next_token[layer] = tokens.stop

    def check_complete(self) -> None:
        if any(token != self._end_token for token in self._next_token.values()):
            raise TransferError("the stream ended with frames missing")
