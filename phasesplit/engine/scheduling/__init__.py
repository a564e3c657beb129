"""Batching, the KV block pool and the prefix cache. Pure: no clock, socket, thread or tensor."""
