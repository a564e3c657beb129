"""The back end for NVIDIA GPUs: Triton for attention and fused operations, cuBLAS for GEMMs.

`backend` is the entry point. CUDA graphs and streams belong to the engine, and are not here.
"""

import os

# Fused multiply-add. Triton 3.10 turns it off by default, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
