"""The KV tier's file format. A segment file is a series of records, each a header and a payload.

A payload is one layer group's block, or one recurrent state, with every rank's heads. It has the
layout of a KV frame.
"""

import struct
from typing import Any, NamedTuple

import xxhash
from numpy.typing import NDArray

FORMAT_VERSION = 1
_MAGIC = b"phsplitK"
# The magic, the format version, the model, the key's length, the key, the payload's size and hash.
_FIELDS = struct.Struct("<8sH16sB37sQ16s")
_HEADER_HASH_BYTES = 8
HEADER_BYTES = _FIELDS.size + _HEADER_HASH_BYTES


class BadRecord(Exception):
    """The message completes the sentence "The file ..."."""


class Header(NamedTuple):
    model: bytes
    """The digest of the fingerprint."""
    key: bytes
    """The block hash, which begins from the tenant, and the layer group."""
    payload_bytes: int
    payload_hash: bytes

    @classmethod
    def of(cls, model: bytes, key: bytes, payload: NDArray[Any]) -> "Header":
        return cls(model, key, payload.nbytes, xxhash.xxh3_128_digest(payload.data))

    def encode(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, self.model, len(self.key), *self[1:])
        return fields + xxhash.xxh3_64_digest(fields)

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        fields, header_hash = data[: _FIELDS.size], data[_FIELDS.size :]
        if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
            raise BadRecord("holds something that is not KV")
        _, version, model, key_bytes, key, payload_bytes, payload_hash = _FIELDS.unpack(fields)
        if version != FORMAT_VERSION:
            raise BadRecord(
                f"has format version {version}, and this release reads {FORMAT_VERSION}"
            )
        if xxhash.xxh3_64_digest(fields) != header_hash:
            raise BadRecord("has a corrupt header")
        return cls(model, key[:key_bytes], payload_bytes, payload_hash)
