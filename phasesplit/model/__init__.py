"""A model: its files, its config, its forward pass and its vision encoder."""
