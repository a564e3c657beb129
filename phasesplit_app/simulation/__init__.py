"""A discrete-event simulation of a cluster, shared by the planner, tests and benchmarks.

It drives the real dispatcher and schedulers, and simulates only time: steps, messages and KV
transfers. Fault injection belongs in tests/simulator.
"""
