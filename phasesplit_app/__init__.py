"""The `phasesplit` command, and the code that assembles the services into a running server.

This is the top layer: it may import the router, the workers and the `phasesplit` library, and none
of them imports it. Ray deployment, batch jobs, load tests and the planner also live here.
"""
