"""The decode side of a hand-off: fetches and verifies a prompt's KV, so that the engine can decode."""
