"""Benchmarks: one entry point for each `make bench*` target.

`sections/` has the measurements that `cpu` and `peers` run, `baselines/` what phasesplit is
compared with, and `support/` the shared helpers. Machines drift, so results are ratios between
things that were measured in the same run.
"""

import os

# Most prompts here are random tokens. A model answers those by repeating itself, so speculation
# would flatter every server that a benchmark starts. `speculation.py` turns it on with the flag.
os.environ.setdefault("PHASESPLIT_SPECULATION", "false")
