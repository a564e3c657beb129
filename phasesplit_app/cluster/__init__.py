"""Runs a server on Ray. This is the only package that imports Ray.

Ray only places and restarts processes: no token or KV byte passes through it. Start with
`deployment`, which owns the router's actor and the `pools`, with one `supervisor` per worker.
`placement` and `resources` decide where actors run, `node_shortage` says why one cannot, and
`embedded` starts a private Ray on one machine.
"""
