"""Tiny checkpoints, and ways to run them on each kernel back end."""
