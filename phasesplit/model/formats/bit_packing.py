"""Splits packed words into a byte for each code.

Words are little-endian, as in safetensors, and hold their first code in their lowest bits.
"""

from collections.abc import Sequence

import torch

_CHUNK_CODES = 1 << 19
"""Codes are unpacked this many at a time, so that the wider temporaries stay in the CPU's cache."""


def unpack_columns(words: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    """Return new uint8 [..., rows, columns], from words that each hold consecutive columns."""
    data = words.contiguous().view(torch.uint8)
    if bits == 8:
        return data[..., :columns].clone()
    # Spread each byte's nibbles over two bytes. That is faster than two strided writes.
    pairs, step = torch.empty(data.shape, dtype=torch.int16), _CHUNK_CODES // 2
    for source, chunk in zip(data.view(-1).split(step), pairs.view(-1).split(step), strict=True):
        chunk.copy_(source)
        chunk |= chunk << 4
        chunk &= 0x0F0F
    return pairs.view(torch.uint8)[..., :columns].contiguous()


def unpack_rows(
    words: torch.Tensor, bits: int, rows: int, order: Sequence[int] | None = None
) -> torch.Tensor:
    """Return new uint8 [..., rows, columns], from int32 words that each hold consecutive rows.

    `order` has the row that is at each place in a word.
    """
    words, per_word = words.contiguous(), 32 // bits
    codes = torch.empty(*words.shape[:-1], per_word, words.shape[-1], dtype=torch.uint8)
    shifts = bits * torch.tensor(order or range(per_word)).argsort().int()[:, None]
    step = max(1, _CHUNK_CODES // (per_word * words.shape[-1]))
    sources, chunks = words.flatten(0, -2).split(step), codes.flatten(0, -3).split(step)
    for source, chunk in zip(sources, chunks, strict=True):
        chunk.copy_(source[:, None] >> shifts)  # Keeps the lowest byte.
        chunk &= 2**bits - 1
    return codes.flatten(-3, -2)[..., :rows, :].contiguous()


def to_signed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Subtract 8 from 4-bit codes, or 128 from 8-bit ones, in place, and return them as int8."""
    return codes.sub_(2 ** (bits - 1)).view(torch.int8)
