"""Benchmarks: one entry point for each `make bench*` target. No test depends on them.

`sections/` has the measurements that `cpu` and `peers` run, `baselines/` what phasesplit is
compared with, and `support/` the shared helpers. Machines drift, so results are ratios between
things that were measured in the same run.
"""
