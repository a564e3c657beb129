"""Helpers that benchmarks share: starting servers, timing engines, workloads and tables."""
