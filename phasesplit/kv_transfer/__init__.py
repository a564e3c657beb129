"""Moves KV between workers: the transport interface, the frame format and the gRPC transport."""
