"""Kernels for NVIDIA GPUs: Triton for attention and the fused steps, cuBLAS for products."""

import os

# Fused multiply-add. Triton 3.10 turns it off by default, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
