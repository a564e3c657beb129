"""The KV cache as plain values: its blocks, their hashes, and their layout."""
