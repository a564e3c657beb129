"""The link between front ends and their scheduler, which only `--frontends` uses.

`frontend.proto` has its messages. `client` is a front end's side, and `server` the scheduler's.
"""
