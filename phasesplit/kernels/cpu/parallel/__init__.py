"""Runs CPU kernels on several threads, without the GIL. No model arithmetic belongs here.

- `launch` encodes a kernel call as a grid of independent tasks.
- `thread_pool` runs those tasks, with work stealing, on top of `atomics`.
- `recording` records a forward pass's launches and replays them, like a CUDA graph.
"""
