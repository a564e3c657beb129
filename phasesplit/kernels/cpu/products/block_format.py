"""How a quantized matrix and its inputs lie in memory.

A block is 16, 32 or 64 consecutive depths, and a product applies its scales once for each block. A
group is one or more blocks whose weights share a scale. A step of one panel is a cache line, with a
word for each output: byte i has depth i, and a 4-bit type has depth 4 + i in that byte's high half.
An FP8 line has the 16 outputs of each of four depths in turn.

A core reads eight sequences from memory faster than one, so the codes are spread over eight
streams. Blocks are numbered through the whole matrix, tile by tile. The even ones have their four
panels in streams 0 to 3, and the odd ones in streams 4 to 7. After the streams come the headers:
for each tile and group, 64 scales, and then 64 offsets if there are any.
"""

from typing import Any, NamedTuple

import numpy as np

from phasesplit.kernels.cpu.products.byte_dot import ByteDot, dot_for
from phasesplit.kernels.cpu.tile import TILE_COLUMNS, TILE_PANELS
from phasesplit.kernels.quantized_weight import CodeType

STREAM_SETS = 2
STREAMS = STREAM_SETS * TILE_PANELS
LINE_BYTES = 64
MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 64
WHOLE_ROW_SHIFT = 30
"""The `group_shift` of a matrix with one group in each row."""
_STORED_SCALE_DTYPES = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.int16}

DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each FP4 code. These are integers, so FP4 can use the integer dot product."""

INPUT_SCALE, INPUT_START, INPUT_SUM, INPUT_EXTRA_WORDS = range(4)
"""The words that follow the int8 codes in a block of inputs: their scale, the first value of an
integer accumulator, and their sum times their scale."""


class BlockFormat(NamedTuple):
    """Everything that a quantized product is compiled for."""

    code_type: CodeType
    block_size: int
    group_shift: int
    """A group has 2 ** group_shift blocks."""
    scale_dtype: str
    """The name of the torch dtype of the scales and offsets."""
    has_offsets: bool

    @property
    def name(self) -> str:
        return "_".join(map(str, self))

    @classmethod
    def from_name(cls, name: str) -> "BlockFormat":
        code_type, block_size, group_shift, scale_dtype, has_offsets = name.split("_")
        sizes = int(block_size), int(group_shift)
        return cls(CodeType(code_type), *sizes, scale_dtype, has_offsets == "True")

    @property
    def code_bits(self) -> int:
        return 4 if self.code_type in (CodeType.INT4, CodeType.FP4) else 8

    @property
    def steps(self) -> int:
        """The steps in a block."""
        return self.block_size * self.code_bits // 32

    @property
    def dot(self) -> ByteDot:
        return dot_for(self.code_bits)

    @property
    def zero_point(self) -> int:
        """What is added to each integer, since x86 multiplies unsigned bytes by signed ones."""
        if self.code_type == CodeType.INT8:
            return 0 if self.dot.takes_signed_weights else 128
        return {CodeType.INT4: 8, CodeType.FP4: max(DOUBLED_FP4), CodeType.FP8: 0}[self.code_type]

    @property
    def quantizes_inputs(self) -> bool:
        return self.code_type != CodeType.FP8

    @property
    def input_words(self) -> int:
        """The size of a block of inputs."""
        if self.quantizes_inputs:
            return self.block_size // 4 + INPUT_EXTRA_WORDS
        return self.block_size

    @property
    def run_bytes(self) -> int:
        """The size of one panel of a block."""
        return self.steps * LINE_BYTES

    @property
    def stored_scale_dtype(self) -> np.dtype[Any]:
        return np.dtype(_STORED_SCALE_DTYPES[self.scale_dtype])

    @property
    def header_bytes(self) -> int:
        """The size of a group's scales and offsets."""
        return TILE_COLUMNS * self.stored_scale_dtype.itemsize * (1 + self.has_offsets)

    def stream_bytes(self, blocks: int) -> int:
        """The distance between streams. As an odd multiple of 512, it spreads them over a cache."""
        size_bytes = -(-blocks // STREAM_SETS) * self.run_bytes
        return size_bytes + (512 - size_bytes) % 1024
