"""The prefill side of a hand-off: streams a prompt's KV out while it is being computed."""
