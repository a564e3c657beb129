"""The Llama architecture: its files, its config and its forward pass."""
