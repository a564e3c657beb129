"""Reserves blocks, fetches KV, and generates."""
