"""`make bench-cuda`: step times against the GPU's roofline, KV transfer, and a load test."""
