"""Matrix products against weights: packing at load time, and the kernels that read the result."""
