"""Benchmarks. They report ratios from one run, and no test depends on them."""
