"""Admits prompts, yields their first token, and serves their KV."""
