"""Runs a server on Ray. This is the only package that imports Ray.

Ray only places and restarts processes: no token or KV byte passes through it. Start with
`deployment`, which owns the router's actor and one `supervisor` per worker. `placement` and
`resources` decide where actors run, and `embedded` starts a private Ray on one machine.
"""
