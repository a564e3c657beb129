"""The GPUs for which step times can be estimated, with the figures of NVIDIA's data sheets."""

from typing import NamedTuple


class Gpu(NamedTuple):
    memory_bytes: float
    """What CUDA can allocate. Cards with GDDR lose a sixteenth of theirs to ECC."""
    memory_bytes_per_s: float
    flops: float
    """Of dense 16-bit products."""
    peer_bytes_per_s: float
    """To the node's other GPUs, in each direction: NVLink, or else PCIe."""
    price_per_hour: float = 0
    """In dollars, where the Splitwise paper gives one for a DGX of 8. Otherwise 0."""


_GIB = 1 << 30

GPUS = {
    "a10-24gb": Gpu(22.5 * _GIB, 600e9, 125e12, 32e9),
    "a100-40gb": Gpu(40 * _GIB, 1555e9, 312e12, 300e9),
    "a100-80gb": Gpu(80 * _GIB, 2039e9, 312e12, 300e9, 17.6 / 8),
    "h100-80gb": Gpu(80 * _GIB, 3350e9, 989e12, 450e9, 38 / 8),
    "h200-141gb": Gpu(140 * _GIB, 4800e9, 989e12, 450e9),
    "l4-24gb": Gpu(22.5 * _GIB, 300e9, 121e12, 32e9),
    "l40s-48gb": Gpu(45 * _GIB, 864e9, 362e12, 32e9),
}
"""By the value of --hardware. The A100, H100 and H200 are the SXM models."""
