"""The CPU back end: numba kernels with LLVM vector code, compiled for the host processor.

Results are batch-invariant: every sum has a fixed order, so a token's output is bit-identical in
any batch, at any chunk size and with any number of threads. `backend` is the entry point.

Terms for a matrix product, out = A B, where A holds activations and B holds weights or KV:

- depth: the dimension that is summed over, often called K.
- word: 32 bits of one column of B. It holds 1, 2, 4 or 8 consecutive depths, by dtype.
- step: one word's worth of depth.
- panel: 16 columns of B, which is one vector of words.
- strip: the panels that are stored interleaved, so that they are read sequentially.
- tile: the block of the output that is accumulated in registers.
"""
