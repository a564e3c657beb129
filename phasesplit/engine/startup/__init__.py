"""Builds an engine: loading, kernel checks, warm-up and sizing the KV cache."""
