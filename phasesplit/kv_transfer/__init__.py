"""The transports that move KV between workers, and the format of its frames.

The code that decides what to send is in `prefill_worker`, and the code that stores it is in
`decode_worker`.
"""
