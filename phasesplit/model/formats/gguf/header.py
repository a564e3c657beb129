"""Reads and checks a GGUF file's header: its metadata and its table of tensors."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from phasesplit.core.errors import StartupError, first_line

Value = TypeVar("Value")

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = {
    **{"Q8_0": 8.5, "Q5_0": 8.5, "Q5_1": 10, "Q4_0": 4.5, "Q4_1": 6},
    **{"Q2_K": 8, "Q3_K": 6, "Q4_K": 6, "Q5_K": 10, "Q6_K": 10, "MXFP4": 4.5},
}
"""Each type's bits per weight on a CPU: a code of 4 or 8, and its share of a group's scale and
offset. Those take 32 bits each where 16 would not hold them exactly."""
_LENGTH = struct.Struct("<Q")
_MAX_ARRAY_ITEMS = 2**24
"""Far more than any vocabulary. A damaged length would otherwise be followed through the file."""


class TensorInfo(NamedTuple):
    type: str
    shape: tuple[int, ...]
    """In torch's order, with the inputs last."""
    offset_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Return a metadata value. It is required unless there is a default."""
        if (value := self.metadata.get(key, default)) is None:
            raise damaged(self.path, f"its metadata lacks {key}")
        if not isinstance(value, kind):
            raise damaged(self.path, f"{key} must be of type {kind.__name__}, not {value!r:.60}")
        return value

    def unsupported(self, what: str, advice: str = "Use the model's safetensors.") -> StartupError:
        return StartupError(f"{self.path} {what}, which is not supported. {advice}")


def damaged(path: Path, cause: str) -> StartupError:
    return StartupError(f"{path} is damaged: {cause.rstrip('.')}. Download it again.")


def read_header(path: Path) -> Header:
    try:
        _check_magic(path)
        with np.errstate(all="raise"):  # A damaged offset can overflow.
            reader = _Reader(path)
        metadata = {key: _value_of(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except EOFError as error:
        raise StartupError(
            f"{path} is truncated or damaged: it has {path.stat().st_size:,} bytes, and its header "
            f"describes at least {error.args[0]:,}. Download it again."
        ) from None
    except (ValueError, LookupError, ArithmeticError) as error:
        raise damaged(path, repr(first_line(error).rstrip("."))) from None
    tensors = {
        each.name: TensorInfo(
            each.tensor_type.name, tuple(each.shape.tolist()[::-1]), each.data_offset, each.n_bytes
        )
        for each in reader.tensors
    }
    end = int(reader.data_offset)
    for name, info in tensors.items():
        if not info.shape or not info.size_bytes:
            raise damaged(path, f"the tensor {name!r} is empty")
        # llama.cpp requires this too. It shows damage to an offset, a shape or a type.
        if info.offset_bytes != end + -end % int(reader.alignment):
            raise damaged(path, f"the tensor {name!r} does not start where the one before it ends")
        end = info.offset_bytes + info.size_bytes
    return Header(path, metadata, tensors)


def _check_magic(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"version"):
        raise StartupError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if not b"GGUF".startswith(start[:4]):
        raise StartupError(f"{path} is not a GGUF file: it starts with {start!r}, not b'GGUF'.")
    if len(start) < 8:
        raise EOFError(8)
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        found = f"version {version}" if version % 2**16 else "a big-endian file"
        raise StartupError(f"{path}: only little-endian GGUF 2 and 3 are supported, not {found}.")


def _value_of(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(np.float32(field.contents())))  # 1e-05, and not 9.99999974e-06.
    return field.contents()


class _Reader(GGUFReader):
    """The library's reader, with bounds checks and a fast path for arrays.

    The library takes many seconds over a vocabulary, and a damaged length can make it loop forever.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_end(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError(end)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Return the value's size in bytes, its parts, which parts are its data, and its types."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.ARRAY or count > _MAX_ARRAY_ITEMS:
            raise ValueError(f"at byte {orig_offs:,} is an array of {count:,} of type {kind.name}")
        parts: list[Any] = []
        if kind == GGUFValueType.STRING:
            data = self.data.data
            for _ in range(count):
                self._check_end(start := end + _LENGTH.size)
                end = start + _LENGTH.unpack_from(data, end)[0]
                parts.append(data[start:end])
            self._check_end(end)
        else:
            parts.append(self._get(end, self.gguf_scalar_to_np[kind], count))
            end += parts[0].nbytes
        return end - orig_offs, parts, list(range(len(parts))), [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Refuse unsupported types here, since the library fails on those newer than itself."""
        names = {each.value: each.name for each in GGMLQuantizationType}
        supported = (*FLOAT_TYPES, *QUANTIZED_TYPES)
        end = 0
        for field in fields:
            *_, shape, (type_id,), (offset,) = field.parts
            if (name := names.get(int(type_id), f"number {type_id}")) not in supported:
                raise StartupError(
                    f"{self.data.filename} stores {field.name!r} in the type {name}, which is not "
                    f"supported. Use a file with only {', '.join(supported)}."
                )
            block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[name]]
            end = max(end, int(offset) + math.prod(shape.tolist()) // block_weights * block_bytes)
        self._check_end(int(start_offs) + end)  # So that the message has the whole file's size.
        super()._build_tensors(start_offs, fields)
