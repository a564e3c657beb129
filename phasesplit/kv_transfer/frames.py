"""The frames of a KV stream: HEADER, then any mix of ROWS and WAITING, then TRAILER.

A frame is 64 bytes and a payload. The 64 bytes are little-endian: a 64-bit checksum of all that
follows it, then as 32-bit numbers the kind, the layer group, the layers in that group (start, stop,
step), the tokens (start, stop) and the heads (start, stop), and then padding. The checksum is
seeded with the attempt's id, so a frame of another attempt fails it.

A row is the KV of one token in one layer, for the frame's heads. Recurrent layers send their state
as rows too, which are numbered as if they were tokens.
"""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import xxhash

from phasesplit.core.errors import PhasesplitError
from phasesplit.core.kv.kv_layout import LayerGroup

LAYOUT = "layers, tokens, keys then values, heads, head size; frame version 3"
"""Part of the model's fingerprint, so that workers with different formats refuse each other."""
FRAME_BYTES = 2 << 20
"""The payload size at which Python's gRPC is quickest. A GPU uses the maximum."""
MAX_FRAME_BYTES = 4 << 20

_CHECKSUM = struct.Struct("<Q")
_FIELDS = struct.Struct("<9I20x")  # The padding starts the payload on a cache line.
PREFIX_BYTES = _CHECKSUM.size + _FIELDS.size


class TransferError(PhasesplitError):
    """KV did not arrive whole."""


class Kind(IntEnum):
    HEADER = 1
    """A KvHeader message."""
    ROWS = 2
    """KV, laid out as LAYOUT says."""
    WAITING = 3
    """Empty. The sender is alive, and the KV is not computed yet."""
    TRAILER = 4
    """A KvTrailer message, which has the reply's first token."""


class KvRegion(NamedTuple):
    """A part of one sequence's KV. Block ids never cross between workers."""

    group: int = 0
    layers: range = range(0)
    """Indexes into the group's layers."""
    tokens: range = range(0)
    heads: range = range(0)
    """Numbered as in the whole model, whichever rank holds them."""

    @property
    def num_rows(self) -> int:
        return len(self.layers) * len(self.tokens)

    def size_bytes(self, groups: Sequence[LayerGroup]) -> int:
        return self.num_rows * len(self.heads) * groups[self.group].head_bytes


class Frame(NamedTuple):
    kind: Kind
    payload: memoryview | bytes = b""
    region: KvRegion = KvRegion()

    def encode(self, attempt_id: int) -> bytes:
        data = bytearray(PREFIX_BYTES) + self.payload
        write_prefix(memoryview(data), self.kind, self.region, attempt_id)
        return bytes(data)


def write_prefix(data: memoryview, kind: Kind, region: KvRegion, attempt_id: int) -> None:
    """Complete a frame whose payload is already in place."""
    group, layers, tokens, heads = region
    numbers = (kind, group, layers.start, layers.stop, layers.step, tokens.start, tokens.stop)
    _FIELDS.pack_into(data, _CHECKSUM.size, *numbers, heads.start, heads.stop)
    _CHECKSUM.pack_into(data, 0, _checksum(data, attempt_id))


def decode_frame(data: memoryview | bytes, attempt_id: int) -> Frame:
    if len(data) < PREFIX_BYTES:
        raise TransferError(f"a frame of {len(data)} bytes is too short")
    view = memoryview(data)
    if _CHECKSUM.unpack_from(view) != (_checksum(view, attempt_id),):
        raise TransferError("a frame failed its checksum")
    kind, group, *numbers = _FIELDS.unpack_from(view, _CHECKSUM.size)
    try:
        region = KvRegion(group, range(*numbers[:3]), range(*numbers[3:5]), range(*numbers[5:]))
        return Frame(Kind(kind), view[PREFIX_BYTES:], region)
    except ValueError as error:
        raise TransferError(f"a frame is malformed: {error}") from None


def _checksum(frame: memoryview, attempt_id: int) -> int:
    checksum = xxhash.xxh3_64(seed=attempt_id)
    checksum.update(frame[_CHECKSUM.size :])  # Releases the GIL.
    return checksum.intdigest()


def frame_regions(region: KvRegion, frame_rows: int) -> Iterator[KvRegion]:
    """Cut a region into frames of up to `frame_rows` rows, in the order of computation."""
    group, layers, tokens, heads = region
    pieces = math.ceil(len(tokens) / frame_rows)
    frame_tokens = math.ceil(len(tokens) / pieces)
    frame_layers = frame_rows // frame_tokens
    for layer in range(0, len(layers), frame_layers):
        for token in range(0, len(tokens), frame_tokens):
            own_layers = layers[layer : layer + frame_layers]
            yield KvRegion(group, own_layers, tokens[token : token + frame_tokens], heads)


class Coverage:
    """Checks that regions cover what was asked for: each head of each row exactly once."""

    def __init__(self, wanted: Sequence[KvRegion], groups: Sequence[LayerGroup]) -> None:
        self._groups = groups
        self._missing = {
            (group, layer, head): tokens
            for group, layers, tokens, heads in wanted
            for layer in layers
            for head in heads
        }

    def add_frame(self, frame: Frame) -> None:
        region, size = frame.region, len(frame.payload)
        expected = region.size_bytes(self._groups) if region.group < len(self._groups) else 0
        if size != expected or not 0 < size <= MAX_FRAME_BYTES:
            raise TransferError(f"a frame holds {size} bytes of KV, and its range takes {expected}")
        self.add(region)

    def add(self, region: KvRegion) -> None:
        """A head's tokens must come in order."""
        group, layers, tokens, heads = region
        for layer, head in itertools.product(layers, heads):
            missing = self._missing.get((group, layer, head), range(0))
            if missing[: len(tokens)] != tokens:
                raise TransferError(
                    f"a frame of layer {layer}, head {head} is missing, repeated or unexpected"
                )
            self._missing[group, layer, head] = missing[len(tokens) :]

    def check_complete(self) -> None:
        if any(self._missing.values()):
            raise TransferError("the stream ended with frames missing")
