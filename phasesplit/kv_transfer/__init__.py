"""The transport interface for KV, its gRPC implementation, and the frame format.

The code that decides what to send is in `prefill_worker`, and the code that stores it is in
`decode_worker`.
"""
