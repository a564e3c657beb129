"""The command line: flags, help text and terminal output. The work is done in other packages.

`main` lists the commands. Slow imports (torch, Ray, aiohttp) go inside the command that needs them,
so that `--help` and the client commands start quickly.
"""
