"""The arithmetic of a forward pass, once for each kind of hardware."""
