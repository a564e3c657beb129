"""Continuous batching over a paged KV cache. The engine knows no phases."""
