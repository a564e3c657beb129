"""A discrete-event simulation of a cluster, shared by the planner, tests and benchmarks."""
