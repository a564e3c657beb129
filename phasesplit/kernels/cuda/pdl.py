"""Programmatic dependent launch (PDL): a kernel starts while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds each, so the gaps between them add up.
PDL needs compute capability 9.0. Every kernel that is launched with it must call `wait` before it
reads activations or KV, and before it writes anything. Weights and the step's layout may be read
earlier, because no kernel of the step writes them.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Block until the previous kernel has finished and its writes are visible."""
    if PDL:
        gdc_wait()


@triton.jit
def launch_next(PDL: tl.constexpr) -> None:
    """Let the next kernel start, once every program of this one has called this or exited."""
    if PDL:
        gdc_launch_dependents()
