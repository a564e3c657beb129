"""Ray places and restarts processes. No token or KV byte passes through it."""
