"""The decode side of a hand-off: fetches a prompt's KV, verifies it, and stores it."""
