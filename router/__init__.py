"""The router: validates requests, places them on workers, and turns tokens into text.

A request passes through `api`, `inputs`, `scheduling` and `workers`, and its tokens return through
`outputs`. `server.py` starts them all.
"""
