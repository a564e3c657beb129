"""Kernels compiled for the host processor. Their results never depend on the batch."""
