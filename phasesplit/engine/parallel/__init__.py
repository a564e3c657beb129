"""Tensor parallelism: how the processes of one worker talk to each other.

Rank 0 has the scheduler and the link to the router. The other ranks, its followers, are its child
processes. They decide nothing, so all ranks always make the same collective calls.
"""
