"""`make bench-cuda`: step times against the roofline, quantized kernels, KV transfer and load."""
