"""The commands that start a server.

`serve` and `batch` start one on Ray, through `ray_server`. `worker` and `router`, in `standalone`,
each start one process without Ray.
"""
