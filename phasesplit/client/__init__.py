"""The Python client for the router's gRPC API, in blocking and asyncio forms.

Both forms share `resumable` (retries), `requests` (encoding) and `replies` (decoding). Nothing here
may import torch, NumPy or another heavy library.
"""
