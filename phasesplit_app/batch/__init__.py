"""The work behind `phasesplit batch`: a file of requests in, and a file of replies out.

`entries` reads the input, `sender` posts it to the HTTP API, and `results` writes the output.
"""
